version: 1
description: A user's model whose reflect padding was replaced with zeros.
nodes:
  input:  {type: audio_in}
  net:    {type: torch, module: "own.py:Reflecting", layout: BCT}
  output: {type: audio_out}
