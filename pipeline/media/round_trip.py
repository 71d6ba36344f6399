"""Frames as they look after compression, for training and scoring."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.program.value import Array


def _through(frames: Array, codec: str, layout: str, options: dict[str, str]) -> Array:
    encoder: Any = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height = frames.shape[2], frames.shape[1] * 2 // 3
    encoder.pix_fmt, encoder.time_base, encoder.framerate = layout, Fraction(1, 30), Fraction(30)
    encoder.options, encoder.thread_count = options, 1
    packets = []
    for index, planes in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(planes, layout)
        frame.pts = index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    decoder: Any = av.CodecContext.create(encoder.codec.canonical_name, "r")
    decoder.thread_count = 1
    return np.stack([x.to_ndarray() for packet in (*packets, None) for x in decoder.decode(packet)])


def through_h264(frames: Array, quality: int, is_live: bool = True) -> Array:
    """Frames are bytes of I420: (n, height * 3 / 2, width). `quality` is x264's CRF."""
    options = {"preset": "veryfast", "crf": str(quality)}
    return _through(
        frames, "libx264", "yuv420p", options | ({"tune": "zerolatency"} if is_live else {})
    )


def through_jpeg(frames: Array, quantiser: int) -> Array:
    """As most webcams send them. `quantiser` runs from 2, the finest, to 31."""
    return _through(frames, "mjpeg", "yuvj420p", {"qmin": str(quantiser), "qmax": str(quantiser)})
