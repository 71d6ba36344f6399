version: 1
description: Compresses speech to a .hop bitstream, at 3 to 12 kbit/s.
latency: 160ms  # EnCodec and Mimi fit too. The default model waits under 40 ms
params:
  kbps: 3
  denoise: false
  model: codec
nodes:
  input:  {type: audio_in}
  narrow: {type: codec_rate, model: $model, keep_offset: true}
  tokens: {type: encode, model: $model, kbps: $kbps, denoise: $denoise}
  output: {type: tokens_out}
