version: 1
description: Passes its input through.
nodes:
  input:  {type: audio_in}
  output: {type: audio_out}
