version: 1
description: Removes noise from speech within 16 ms, for monitoring and hearing.
latency: 16ms
params:
  strength: 1.0
  gain: 0
  bypass: false
  model: denoise-fast
  solver: auto
  steps: null
nodes:
  input:   {type: audio_in}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  centred: {type: remove_offset, hop: 64, strength: $strength}
  stft:    {type: stft, window: 512, hop: 64, synthesis: 128}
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
