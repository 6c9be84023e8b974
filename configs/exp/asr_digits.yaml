# @package _global_
# Single words at 8 kHz, such as the Free Spoken Digit Dataset. Give recipe.data.
defaults: [asr, _self_]
recipe:
  sample_rate: 8000
  n_fft: 256
  hop_length: 80
  n_mels: 40
  f_max: 4000.0
  subsampling: 2  # The shortest clips have 15 frames, and "three" needs 6 steps.
  layers: 4
  gating_width: 128
  time_stretch: 0.2
  time_mask_share: 0.12
runner:
  max_train_steps: 4000
  train_batch_size: 32
  learning_rate: 3.0e-3
  lr_warmup_steps: 300
  validation_steps: 500
  checkpointing_steps: 500
ema:
  decay: 0.995
