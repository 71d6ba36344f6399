version: 1
description: Turns a .hop bitstream back into speech, and conceals what was lost.
latency: 160ms  # EnCodec and Mimi fit too. The default model waits under 40 ms
params:
  model: codec
nodes:
  input:  {type: tokens_in, model: $model}
  speech: {type: decode, model: $model}
  output: {type: audio_out}
