# @package _global_
# A small SummaryMixing Branchformer with CTC that trains on a CPU in minutes.
# docs/asr.md and docs/speech-data.md explain each key.
prebuild: true
recipe:
  _target_: resilient.recipes.asr.build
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
  max_seconds: 120.0
  cache_features: true
  fold_text: false
  select_by: soft_error  # or loss, wer, cer
  sample_rate: 16000
  n_fft: 512
  hop_length: 160
  n_mels: 80
  f_max: 8000.0
  mixer: summary  # or attention
  width: 96
  heads: 2
  layers: 3
  subsampling: 4
  subsampling_channels: 16
  gating_width: 192
  kernel_size: 15
  dropout: 0.1
  time_stretch: 0.1
  edge_trim: 0.0
  frequency_warp: 0.04
  equaliser: 0.15
  frequency_masks: 2
  frequency_mask_share: 0.15
  time_masks: 2
  time_mask_share: 0.05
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
  weight_decay: 0.05
  betas: [0.9, 0.98]
