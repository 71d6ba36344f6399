version: 1
description: Passes its input through.
nodes:
  input:  {type: media_in}
  output: {type: media_out}
