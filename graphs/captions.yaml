version: 1
description: Writes down speech as it is spoken, with Whisper.
latency: 144ms  # until speech is detected. Whisper's text follows when it is ready
params:
  model: openai/whisper-base
  language: auto
  prompt: ""
  pause: 500ms
  partials: 1s
  whole_window: false
nodes:
  input:   {type: audio_in}
  aligned: {type: align_polarity}
  mono:    {type: downmix}
  narrow:  {type: resample, rate: 16000, keep_offset: true}
  chance:  {type: speech_probability}
  vad:     {type: vad, pause: $pause, early_notice: true}
  words:   {type: captions, from: {in: narrow, speech: vad}, model: $model, language: $language, prompt: $prompt, partials: $partials,
            whole_window: $whole_window}
  text:    {type: events_out}
