version: 1
description: The same as video-denoise, whose best model is also its fastest.
extends: video-denoise
latency: 150ms
