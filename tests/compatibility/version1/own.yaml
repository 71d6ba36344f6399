version: 1
description: A user's tensor node, torch node and host nodes.
params:
  drive: 3
nodes:
  input:  {type: audio_in}
  drive:  {type: "own.py:Drive", amount: $drive}
  net:    {type: torch, module: "own.py:Recurrent", rate: 16000, layout: BCT}
  level:  {type: "own.py:Normalise"}
  echo:   {type: "own.py:Echo"}
  output: {type: audio_out}
