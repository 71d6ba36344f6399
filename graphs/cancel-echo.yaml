version: 1
description: Removes the echo of the loudspeakers (far) from the microphone (near), at any rate.
latency: 48ms
params:
  suppression: 1.0
  bypass: false
  model: cancel-echo
nodes:
  near:         {type: audio_in}
  near_narrow:  {type: resample, rate: 16000, keep_offset: true}
  near_centred: {type: remove_offset}

  far:          {type: audio_in}
  far_narrow:   {type: resample, rate: 16000, keep_offset: true}
  far_centred:  {type: remove_offset}

  cancel: {type: cancel_echo, from: {near: near_centred, far: far_centred}, model: $model, suppression: $suppression}
  istft:  {type: istft}
  back:   {type: resample, like: near}

  # The canceller stops at 8 kHz. The band above comes back under the gain of its top bins.
  passed:   {type: resample, like: near, from: near_narrow}
  envelope: {type: envelope, from: cancel.gain}
  top_gain: {type: resample, like: near}
  full:     {type: top_band, from: {processed: back, original: near, passed: passed, gain: top_gain}}

  switch: {type: bypass, from: {wet: full, dry: near}, enabled: $bypass}
  output: {type: audio_out}
