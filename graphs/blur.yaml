version: 1
description: Blurs or replaces the room behind a person.
latency: 100ms
params:
  model: null
  strength: 1.0
  replace: null
nodes:
  input:      {type: video_in, colour: native}
  person:     {type: person_mask, model: $model}
  background: {type: background, from: {in: input, mask: person}, strength: $strength, replace: $replace}
  output:     {type: video_out}
