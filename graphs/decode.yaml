version: 1
description: Turns a .hop bitstream back into speech, and conceals what was lost.
params:
  model: codec
nodes:
  input:  {type: tokens_in, model: $model}
  speech: {type: decode, model: $model}
  output: {type: audio_out}
