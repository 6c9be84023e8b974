# @package _global_
# A small Transformer TTS that trains on a CPU in minutes. docs/tts.md and docs/speech-data.md explain each key.
prebuild: true
recipe:
  _target_: resilient.recipes.tts.build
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
  max_seconds: 60.0
  cache_features: true
  sample_rate: 16000
  n_fft: 1024
  hop_length: 256
  n_mels: 80
  f_max: 8000.0
  phonemes: null  # null: the model reads letters
  spell_numbers: false
  select_by: mcd
  model: transformer
  reduction: 4
  width: 96
  heads: 2
  encoder_layers: 2
  decoder_layers: 2
  feed_forward_width: 256
  prenet_width: 64
  postnet_width: 48
  postnet_layers: 3
  dropout: 0.1
  prenet_dropout: 0.5
  stop_weight: 5.0
  guided_attention_weight: 2.0
  guided_attention_sigma: 0.2
runner:
  max_train_steps: 1000
  train_batch_size: 8
  learning_rate: 2.0e-3
  lr_scheduler: cosine
  lr_warmup_steps: 100
  validation_steps: 250
  checkpointing_steps: 250
  num_workers: 0
ema:
  decay: 0.99
optimizer:
  weight_decay: 0.01
  betas: [0.9, 0.98]
