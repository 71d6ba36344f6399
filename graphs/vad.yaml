version: 1
description: Says when speech starts and ends.
latency: 144ms
params:
  threshold: 0.5
  pause: 400ms
  model: vad
nodes:
  input:   {type: audio_in}
  aligned: {type: align_polarity}
  mono:    {type: downmix}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  chance:  {type: speech_probability, model: $model}
  vad:     {type: vad, threshold: $threshold, pause: $pause}
  events:  {type: events_out}
