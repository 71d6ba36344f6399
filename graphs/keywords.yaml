version: 1
description: Spots the words yes, no, up, down, left, right, on, off, stop and go.
latency: 48ms
params:
  threshold: 0.8
  model: keywords
nodes:
  input:   {type: audio_in}
  aligned: {type: align_polarity}
  mono:    {type: downmix}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  chance:  {type: keyword_probability, model: $model}
  spot:    {type: keywords, model: $model, threshold: $threshold}
  events:  {type: events_out}
