version: 1
description: Takes the room out of speech.
extends: denoise
params: {model: dereverb}
