version: 1
description: Removes the noise of a dim camera from video, and keeps up with 720p at 30 frames a second.
latency: 150ms
params:
  model: video-denoise
nodes:
  input:  {type: video_in, colour: native}
  clean:  {type: video_denoise, model: $model}
  output: {type: video_out}
