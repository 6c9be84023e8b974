# @package _global_
# English sentences from an hour or more of one speaker, in minutes on a CPU. Give recipe.data.
# Its phonemes need `pip install piper-tts`.
defaults: [tts, _self_]
recipe:
  model: parallel
  phonemes: en-us
  spell_numbers: true
  sample_rate: 22050
  n_fft: 1024
  hop_length: 256
  n_mels: 80
  reduction: 2
  width: 160
  encoder_layers: 4
  decoder_layers: 5
  feed_forward_width: 384
  dropout: 0.0
runner:
  max_train_steps: 2500
  train_batch_size: 8
  learning_rate: 2.0e-3
  lr_warmup_steps: 100
  validation_steps: 500
  checkpointing_steps: 500
ema:
  decay: 0.99
