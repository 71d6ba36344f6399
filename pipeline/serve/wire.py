"""Binary messages to steps, and back."""

from __future__ import annotations

import functools
import io

import numpy as np

from hopline.graph.spec import Spec
from hopline.program.value import Array
from hopline.serve.limits import Close, Refusal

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


def samples_from(data: bytes | memoryview, form: str, channels: int) -> Array:
    """Float32 (channels, n), from interleaved little-endian samples."""
    if form == "f32":
        flat = np.frombuffer(data, "<f4")
    elif form == "s16":
        flat = np.frombuffer(data, "<i2") * np.float32(1 / 32768)
    else:
        flat = _g711(form)[0][np.frombuffer(data, np.uint8)]
    return flat.reshape(-1, channels).T


def bytes_from(samples: Array, form: str) -> bytes:
    if form == "f32":
        return samples.T.astype("<f4", copy=False).tobytes()
    whole = np.rint(samples.T.clip(-1, 32767 / 32768) * 32768).astype("<i2")
    codes: Array = whole if form == "s16" else _g711(form)[1][whole.astype(int) + 32768]
    return codes.tobytes()


def _bad_frame(problem: str, spec: Spec, form: str) -> Refusal:
    fix = "Send one {}×{} frame in each message, as {}.".format(*spec.size, form)
    return Refusal(Close.BAD_DATA, "bad_data", f"a frame {problem}. {fix}")


def _frame_from(data: bytes | memoryview, form: str, spec: Spec) -> Array:
    width, height = spec.size
    if form == "rgb":
        if len(data) != 3 * width * height:
            raise _bad_frame(f"has {len(data)} bytes", spec, form)
        return np.frombuffer(data, np.uint8).reshape(height, width, 3)
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        if image.size != spec.size:  # known before a pixel is decoded
            raise _bad_frame("is {}×{}".format(*image.size), spec, form)
        return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise _bad_frame("cannot be decoded", spec, form) from None


def _frame_bytes(frame: Array, form: str) -> bytes:
    if form == "rgb":
        return frame.tobytes()
    from PIL import Image

    Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return content.getvalue()


def decode(data: bytes | memoryview, form: str, spec: Spec) -> Array:
    """As the engine takes them: time last."""
    if spec.kind == "audio":
        return samples_from(data, form, spec.channels)
    return _frame_from(data, form, spec).transpose(2, 0, 1)[..., None]


def encode(steps: Array, form: str, spec: Spec) -> list[bytes]:
    if spec.kind == "audio":
        return [bytes_from(steps, form)] if steps.size else []
    return [_frame_bytes(frame, form) for frame in steps.transpose(3, 1, 2, 0)]
