version: 1
description: Gives telephone speech its band from 4 to 8 kHz. The output is at 16 kHz or more.
latency: 56ms
params:
  strength: 1.0
  model: widen
  solver: auto
  steps: null
nodes:
  input:   {type: audio_in}
  # At this quality, 8 kHz input stays flat almost to 4 kHz.
  wide:    {type: resample, rate: 16000, quality: 120, keep_offset: true}
  centred: {type: remove_offset, strength: $strength}
  stft:    {type: stft, window: 512, hop: 256}
  flow:    {type: flow, model: $model, solver: $solver, steps: $steps, strength: $strength}
  istft:   {type: istft}
  back:    {type: resample, like: input, at_least: 16000}
  output:  {type: audio_out}
