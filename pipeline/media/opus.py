"""Speech as it sounds after a low-rate call, for training and scoring."""

from __future__ import annotations

import io

import av
import numpy as np

from hopline.program.value import Array


def through_opus(signal: Array, rate: int, bit_rate: int) -> Array:
    """Mono, through libopus in `voip` mode at a constant rate. Length and timing are kept."""
    coded = io.BytesIO()
    with av.open(coded, "w", "ogg") as file:
        options = {"application": "voip", "vbr": "off"}
        stream = file.add_stream("libopus", rate, options, bit_rate=bit_rate)
        stream.codec_context.layout = "mono"
        frame = av.AudioFrame.from_ndarray(signal.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    converter = av.AudioResampler("flt", "mono", rate)
    with av.open(io.BytesIO(coded.getvalue()), "r") as decoded:
        frames = [out for x in (*decoded.decode(audio=0), None) for out in converter.resample(x)]
    heard = np.concatenate([frame.to_ndarray()[0] for frame in frames])[: len(signal)]
    return np.pad(heard, (0, len(signal) - len(heard)))
