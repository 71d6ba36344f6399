version: 1
description: Passes its input through.
latency: 40ms
nodes:
  input:  {type: media_in}
  output: {type: media_out}
