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
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  centred: {type: remove_offset, strength: $strength}
  stft:    {type: stft, window: 512, hop: 256}
  flow:    {type: flow, model: $model, solver: $solver, steps: $steps, strength: $strength}
  istft:   {type: istft}
  back:    {type: resample, like: input}

  # The model stops at 8 kHz. The band above comes back under the gain of its top bins.
  passed:   {type: resample, like: input, from: narrow}
  envelope: {type: envelope, from: flow.gain}
  top_gain: {type: resample, like: input}
  full:     {type: top_band, from: {processed: back, original: input, passed: passed, gain: top_gain}}

  level:  {type: gain, db: $gain}
  switch: {type: bypass, from: {wet: level, dry: input}, enabled: $bypass}
  output: {type: audio_out}
