# @package _global_
# Fine-tunes Chronos-Bolt or Chronos-2, and needs the extra `chronos`. Without recipe.data it trains on Tourism monthly.
# docs/timeseries.md and docs/timeseries-data.md explain each key.
prebuild: true

recipe:
  _target_: resilient.recipes.timeseries.pretrained.build
  pretrained: amazon/chronos-bolt-tiny
  data: null
  val_data: null

  # Windows and splits. Sizes that are null follow from the data.
  horizon: null
  context: null
  season: null
  split: null
  stride: null
  standardize: false
  select_by: loss

  # Covariates, which only Chronos-2 takes.
  known_covariates: null
  past_covariates: null
  calendar: null

  # Reading. What is null is worked out from the file, or asked for if the file is ambiguous.
  time_column: null
  id_columns: null
  value_columns: null
  freq: null
  dayfirst: null
  date_format: null
  decimal: null
  repeats: refuse
  gaps: mask
  time_zone: null
  times_in_header: null
  encoding: null
  missing: null
  sheet: null

runner:
  max_train_steps: 500
  train_batch_size: 16
  eval_batch_size: 32
  learning_rate: 3.0e-5
  lr_scheduler: cosine
  lr_warmup_steps: 20
  validation_steps: 100
  checkpointing_steps: 100
  num_workers: 0

ema:
  decay: 0.99

optimizer:
  weight_decay: 0.01
