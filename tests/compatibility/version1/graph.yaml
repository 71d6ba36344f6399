version: 1
description: Every key of a graph file, and every way to write an edge or a value.
latency: 60ms
hop: 4ms
overload: conceal
params:
  wet: -9
  dry_only: false
nodes:
  input:  {type: audio_in}
  narrow: {type: resample, rate: 8k}
  stft:   {type: stft, window: 64, hop: 32}
  istft:  {type: istft}
  back:   {type: resample, rate: 16 kHz}
  inner:  {type: graph, path: own.yaml, drive: 2}
  late:   {type: delay, time: 10ms}
  quiet:  {type: gain, db: $wet}
  softer: {type: gain, db: -6 dB, from: input}
  both:   {type: mix, from: [softer, quiet]}
  switch: {type: bypass, from: {wet: both, dry: input}, enabled: $dry_only}
  output: {type: audio_out}
  wet:    {type: audio_out, from: quiet}
