version: 1
description: Cleans the sound and the picture of a call, and keeps them in step.
latency: 150ms
params:
  strength: 1.0
  gain: 0
  bypass: false
nodes:
  sound:         {type: audio_in}
  voice:         {type: graph, path: denoise, strength: $strength, gain: $gain, bypass: $bypass}
  clean_sound:   {type: audio_out}
  picture:       {type: video_in, colour: native}
  steady:        {type: graph, path: video-denoise}
  clean_picture: {type: video_out}
