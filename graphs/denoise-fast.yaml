version: 1
description: Removes noise from speech within 16 ms, for monitoring and hearing.
extends: denoise
latency: 16ms
params: {model: denoise-fast}
