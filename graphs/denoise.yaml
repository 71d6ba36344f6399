version: 1
description: Removes noise from speech, at any rate and channel count.
latency: 48ms
params:
  strength: 1.0
  gain: 0
  bypass: false
  model: denoise
  solver: auto
  steps: null
nodes:
  input:   {type: audio_in}
  narrow:  {type: resample, for_model: $model, keep_offset: true}
  centred: {type: remove_offset, for_model: $model, strength: $strength}
  stft:    {type: stft, for_model: $model}
  flow:    {type: flow, model: $model, solver: $solver, steps: $steps, strength: $strength}
  istft:   {type: istft}
  back:    {type: resample, like: input}

  # Where the input's rate is above the model's, the band between them comes back
  # under the gain of the model's top bins.
  passed:   {type: resample, like: input, from: narrow}
  envelope: {type: envelope, from: flow.gain}
  top_gain: {type: resample, like: input}
  full:     {type: top_band, from: {processed: back, original: input, passed: passed, gain: top_gain}}

  level:  {type: gain, db: $gain}
  switch: {type: bypass, from: {wet: level, dry: input}, enabled: $bypass}
  output: {type: audio_out}
