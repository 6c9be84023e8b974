# @package _global_
# Probabilistic forecasting. Without recipe.data it trains on Tourism monthly.
# docs/timeseries.md and docs/timeseries-data.md explain each key.
prebuild: true

recipe:
  _target_: resilient.recipes.timeseries.build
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

  # The model.
  head: mixture
  patch: null
  width: 64
  layers: 2
  dropout: 0.1

  # Covariates: columns known in advance, columns known only for the past, and true for features of the date.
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
  max_train_steps: 2000
  train_batch_size: 64
  eval_batch_size: 128
  learning_rate: 2.0e-3
  lr_scheduler: cosine
  lr_warmup_steps: 50
  validation_steps: 250
  checkpointing_steps: 250
  num_workers: 0

ema:
  decay: 0.99

optimizer:
  weight_decay: 0.01
