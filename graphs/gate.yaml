version: 1
description: Mutes all but speech.
latency: 144ms
params:
  threshold: 0.5
  pause: 400ms
  db: -60
nodes:
  input:   {type: audio_in}
  aligned: {type: align_polarity}
  mono:    {type: downmix}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  chance:  {type: speech_probability}
  vad:     {type: vad, threshold: $threshold, pause: $pause}
  gate:    {type: gate, from: {in: input, active: vad.active}, db: $db}
  output:  {type: audio_out}
