version: 1
description: One compiled region with state, a delay and a live parameter.
nodes:
  input:  {type: audio_in}
  net:    {type: torch, module: "own.py:Recurrent", rate: 16000, layout: BCT}
  level:  {type: gain, db: -3}
  output: {type: audio_out}
