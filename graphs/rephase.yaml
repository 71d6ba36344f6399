version: 1
description: Makes speech from STFT magnitudes, taken from its input or from a .npy file.
latency: 48ms
params:
  model: rephase
  solver: auto
  steps: null
nodes:
  input:     {type: audio_in}
  narrow:    {type: resample, rate: 16000, keep_offset: true}
  centred:   {type: remove_offset}
  stft:      {type: stft, window: 512, hop: 256}
  magnitude: {type: magnitude}
  features:  {type: features_in}
  flow:      {type: flow, model: $model, solver: $solver, steps: $steps}
  istft:     {type: istft}
  back:      {type: resample, like: input}
  output:    {type: audio_out}
