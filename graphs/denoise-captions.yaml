version: 1
description: Removes noise from speech, and writes it down at the same time.
latency: 48ms
params:
  model: openai/whisper-base
  language: auto
  prompt: ""
  strength: 1.0
nodes:
  input:  {type: audio_in}
  clean:  {type: graph, path: denoise, strength: $strength}
  output: {type: audio_out}

  # Whisper hears the input, so `strength` changes only the sound.
  words:  {type: graph, path: captions, from: input, model: $model, language: $language, prompt: $prompt}
  text:   {type: events_out}
