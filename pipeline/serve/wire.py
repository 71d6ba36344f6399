"""What travels over a socket: steps as binary messages, and events as JSON."""

from __future__ import annotations

import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from hopline.events import Event, Word
from hopline.graph.spec import Spec
from hopline.program.value import Array
from hopline.serve.refusals import Close, Refusal

SAMPLE_BYTES = {"f32": 4, "s16": 2, "mulaw": 1, "alaw": 1}
FORMATS = {"audio": tuple(SAMPLE_BYTES), "video": ("rgb", "jpeg")}
_JPEG_QUALITY = 92


@functools.cache
def _g711(law: str) -> tuple[Array, Array]:
    """The sample of each code, and the nearest code to each 16-bit sample."""
    codes = np.arange(256) ^ (0xFF if law == "mulaw" else 0xD5)
    segment, step = codes >> 4 & 7, codes & 15
    if law == "mulaw":
        size = ((2 * step + 33) << segment + 2) - 132
    else:
        size = np.where(segment, (2 * step + 33) << segment + 2, (2 * step + 1) << 3)
    levels = np.where(codes & 128, -size, size)
    order = np.argsort(levels, kind="stable")
    middles = (levels[order][1:] + levels[order][:-1]) / 2
    nearest = order[np.searchsorted(middles, np.arange(-32768, 32768), "right")]
    return (levels / 32768).astype(np.float32), nearest.astype(np.uint8)


def samples_from(data: bytes | memoryview, wire_format: str, channels: int) -> Array:
    """Float32 (channels, n), from interleaved little-endian samples."""
    if wire_format == "f32":
        flat = np.frombuffer(data, "<f4")
    elif wire_format == "s16":
        flat = np.frombuffer(data, "<i2") * np.float32(1 / 32768)
    else:
        flat = _g711(wire_format)[0][np.frombuffer(data, np.uint8)]
    return flat.reshape(-1, channels).T


def bytes_from(samples: Array, wire_format: str) -> bytes:
    if wire_format == "f32":
        return samples.T.astype("<f4", copy=False).tobytes()
    whole = np.rint(samples.T.clip(-1, 32767 / 32768) * 32768).astype("<i2")
    codes: Array = (
        whole if wire_format == "s16" else _g711(wire_format)[1][whole.astype(int) + 32768]
    )
    return codes.tobytes()


def _bad_frame(problem: str, spec: Spec, wire_format: str) -> Refusal:
    fix = "Send one {}×{} frame in each message, as {}.".format(*spec.size, wire_format)
    return Refusal(Close.BAD_DATA, "bad_data", f"a frame {problem}. {fix}")


def _frame_from(data: bytes | memoryview, wire_format: str, spec: Spec) -> Array:
    width, height = spec.size
    if wire_format == "rgb":
        if len(data) != 3 * width * height:
            raise _bad_frame(f"has {len(data)} bytes", spec, wire_format)
        return np.frombuffer(data, np.uint8).reshape(height, width, 3)
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        if image.size != spec.size:  # known before a pixel is decoded
            raise _bad_frame("is {}×{}".format(*image.size), spec, wire_format)
        return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise _bad_frame("cannot be decoded", spec, wire_format) from None


def _frame_bytes(frame: Array, wire_format: str) -> bytes:
    if wire_format == "rgb":
        return frame.tobytes()
    from PIL import Image

    Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return content.getvalue()


def decode(data: bytes | memoryview, wire_format: str, spec: Spec) -> Array:
    """As the engine takes them: time last."""
    if spec.kind == "audio":
        return samples_from(data, wire_format, spec.channels)
    return _frame_from(data, wire_format, spec).transpose(2, 0, 1)[..., None]


def encode(steps: Array, wire_format: str, spec: Spec) -> list[bytes]:
    if spec.kind == "audio":
        return [bytes_from(steps, wire_format)] if steps.size else []
    return [_frame_bytes(frame, wire_format) for frame in steps.transpose(3, 1, 2, 0)]


def event_record(event: Event) -> dict[str, Any]:
    return {name: x for name, x in dataclasses.asdict(event).items() if x is not None}


def event_from(record: Mapping[str, Any]) -> Event:
    """Keys that a later release may add are left out."""
    fields = {x.name: record[x.name] for x in dataclasses.fields(Event) if x.name in record}
    if "words" in fields:
        fields["words"] = tuple(Word(x["text"], x["start"], x["end"]) for x in fields["words"])
    return Event(**fields)
