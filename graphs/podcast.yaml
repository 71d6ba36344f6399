version: 1
description: Evens out the speakers of a recording, and finishes it at -16 LUFS and under -1 dBTP.
latency: 64ms
params:
  strength: 0.95
  lufs: -16
  ceiling: -1.5
nodes:
  input:    {type: audio_in}
  clean:    {type: graph, path: denoise, strength: $strength}
  rumble:   {type: highpass, hz: 70, order: 4}
  tone:     {type: eq, bands: [{hz: 250, db: -1.5, q: 1}, {hz: 3200, db: 2, q: 0.8}]}
  # Each speaker is brought to one level, so that the compressor works alike on all of them.
  level:    {type: loudness, lufs: -20, follows: speakers, on_files: start_measured}
  compress: {type: compressor, threshold: -22, ratio: 3}
  loudness: {type: loudness, lufs: $lufs, follows: speech, on_files: exact, start_gain: 8.5, most_gain: 30}
  peaks:    {type: limiter, ceiling: $ceiling}
  output:   {type: audio_out}
