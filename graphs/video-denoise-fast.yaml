version: 1
description: Removes the noise of a dim camera from video, and keeps up with 720p at 30 frames a second.
extends: video-denoise
latency: 150ms
params: {model: video-denoise-fast}
