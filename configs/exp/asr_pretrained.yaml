# @package _global_
# Fine-tunes a CTC model of transformers, or Whisper. Give recipe.pretrained and recipe.data.
# docs/asr.md and docs/speech-data.md explain each key.
prebuild: true
recipe:
  _target_: resilient.recipes.asr.pretrained.build
  pretrained: null  # such as facebook/wav2vec2-base-960h or openai/whisper-tiny
  data: null  # null: the synthetic corpus
  val_data: null  # null: val_share of the data is held out
  test_data: null
  # Reading. What is null is worked out from the file, or asked for if the file is ambiguous.
  audio_column: null
  text_column: null
  start_column: null
  end_column: null
  duration_column: null
  speaker_column: null
  ignore_columns: null
  time_unit: null  # s, ms or samples
  encoding: null  # such as cp1251; null: Unicode
  val_share: 0.05
  max_seconds: 30.0
  fold_text: false
  select_by: soft_error  # or loss, wer, cer
  language: null  # Whisper's, such as en; null: it is detected
  window_seconds: null  # Whisper's; null: the model's own
  frozen_share: 0.0
  trim_seconds: 0.05
  speed_change: 0.15
  equaliser_db: 4.0
  noise_share: 0.5
runner:
  max_train_steps: 500
  train_batch_size: 8
  learning_rate: null  # null: one that suits the model
  lr_scheduler: linear
  lr_warmup_steps: 50
  validation_steps: 250
  checkpointing_steps: 250
  keep_checkpoints: 2
  num_workers: 0
ema:
  decay: null
optimizer:
  weight_decay: 0.01
  betas: [0.9, 0.98]
