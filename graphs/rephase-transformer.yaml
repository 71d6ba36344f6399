version: 1
description: Finds the phase of speech, with the manual's example of a velocity network.
latency: 48ms
params:
  weights: ../models/weights/rephase-transformer.safetensors
  steps: 5
nodes:
  input:     {type: audio_in}
  narrow:    {type: resample, rate: 16000}
  stft:      {type: stft, window: 512, hop: 256}
  compress:  {type: compress_spectrum, exponent: 0.3}
  magnitude: {type: magnitude}
  flow:
    type: flow
    velocity: hopline.models.flow.example:Velocity
    weights: $weights
    layout: BTF
    predicts: end
    noise_shape: [1, 257]
    complex_noise: true
    sigma: 0.2
    steps: $steps
  restored:  {type: with_magnitude, from: [flow, magnitude]}
  expand:    {type: expand_spectrum, exponent: 0.3}
  istft:     {type: istft}
  back:      {type: resample, like: input}
  output:    {type: audio_out}
