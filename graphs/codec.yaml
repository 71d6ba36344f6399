version: 1
description: Encodes and decodes speech, so that you hear what the codec does.
latency: 224ms  # EnCodec and Mimi fit too. The default model waits under 40 ms
params:
  kbps: 3
  denoise: false
  model: codec
nodes:
  input:  {type: audio_in}
  tokens: {type: graph, path: encode, model: $model, kbps: $kbps, denoise: $denoise}
  speech: {type: decode, model: $model}
  back:   {type: resample, like: input}
  output: {type: audio_out}
