version: 1
description: Speaks text with a Piper voice, and gives the times of its words.
latency: 10ms  # for what follows the voice, such as a resampler. Text has no clock to be late by
params:
  voice: en_US-ljspeech-medium
  speaker: 0
  speed: 1
  pause: 200ms
  comma_after: 120
  noise_scale: null
  noise_w: null
  seed: 0
nodes:
  text:   {type: text_in}
  voice:  {type: speak, voice: $voice, speaker: $speaker, speed: $speed, pause: $pause, comma_after: $comma_after,
           noise_scale: $noise_scale, noise_w: $noise_w, seed: $seed}
  speech: {type: audio_out}
  words:  {type: events_out, from: voice.words}
