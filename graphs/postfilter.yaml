version: 1
description: Repairs speech that has been through a low-rate codec.
latency: 48ms
params:
  strength: 1.0
  model: postfilter
  solver: auto
  steps: null
nodes:
  input:   {type: audio_in}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  centred: {type: remove_offset, strength: $strength}
  stft:    {type: stft, window: 512, hop: 256}
  flow:    {type: flow, model: $model, solver: $solver, steps: $steps, strength: $strength}
  istft:   {type: istft}
  back:    {type: resample, like: input, at_least: 16000}
  output:  {type: audio_out}
