version: 1
description: Doubles the width and height of video, from past frames only.
latency: 150ms
params:
  model: upscale
  steps: 1
  past: true
nodes:
  input:  {type: video_in, colour: native}
  large:  {type: upscale, model: $model, steps: $steps, past: $past}
  output: {type: video_out}
