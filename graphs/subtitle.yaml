version: 1
description: Writes speech over its own video.
latency: 250ms  # Whisper's text follows when it is ready
params:
  model: openai/whisper-base
  language: auto
  prompt: ""
nodes:
  sound:    {type: audio_in}
  heard:    {type: audio_out}
  words:    {type: graph, path: captions, model: $model, language: $language, prompt: $prompt}
  picture:  {type: video_in, colour: native}
  lettered: {type: subtitles, from: {in: picture, text: words}}
  seen:     {type: video_out}
