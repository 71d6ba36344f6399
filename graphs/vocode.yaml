version: 1
description: Makes speech from 80 Mel bands, taken from its input or from a .npy file.
latency: 48ms
params:
  model: vocode
  solver: auto
  steps: null
nodes:
  input:    {type: audio_in}
  narrow:   {type: resample, rate: 16000, keep_offset: true}
  centred:  {type: remove_offset}
  stft:     {type: stft, window: 512, hop: 256}
  mel:      {type: mel, bands: 80}
  features: {type: features_in}
  flow:     {type: flow, model: $model, solver: $solver, steps: $steps}
  istft:    {type: istft}
  back:     {type: resample, like: input}
  output:   {type: audio_out}
