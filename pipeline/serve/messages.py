"""Reads a client's query and text messages. Nothing in them can name a graph, file or model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from hopline import units
from hopline.errors import HoplineError, suggest
from hopline.serve import limits, wire
from hopline.serve.refusals import Close, Refusal
from hopline.serve.settings import Form, Settings

_QUERY = ("rate", "channels", "format", "width", "height", "steps", "token")
Fields = dict[str, dict[str, tuple[type, ...]]]
"""For each type of message, the JSON types that each of its fields may have."""
FILE_FIELDS: Fields = {"file": {"bytes": (int,), "suffix": (str,), "set": (dict,)}}
_STREAM_FIELDS: Fields = {
    "set": {"name": (str,), "value": (bool, int, float, str)},
    "gap": {"samples": (int,)},
    "stats": {},
    "end": {},
}


def _bad_query(message: str) -> Refusal:
    return Refusal(Close.REFUSED, "bad_request", message)


def _number(query: Mapping[str, str], key: str, allowed: Iterable[int], default: str = "") -> int:
    text, choices = query.get(key, default), sorted(set(allowed))
    try:
        number = units.sample_rate(text) if key == "rate" else int(text[:12])
    except ValueError:
        number = None
    if number not in choices:
        problem = f"{key}={text[:20]} is not served" if key in query else f"the URL has no {key}"
        raise _bad_query(f"{problem}. Choose from: {', '.join(map(str, choices))}.")
    return number


def read_query(
    query: Mapping[str, str], kinds: Iterable[str], settings: Settings
) -> tuple[Form, str]:
    """The stream's form, and the format of its binary messages."""
    if unknown := [key[:40] for key in query if key not in _QUERY]:
        raise _bad_query(f"the URL may not set '{unknown[0]}'. {suggest(unknown[0], _QUERY)}")
    kind = "video" if "width" in query or "height" in query else "audio"
    if kind not in kinds:
        fix = "Give rate and channels." if kind == "video" else "Give width and height."
        raise _bad_query(f"this graph takes no {kind}. {fix}")
    wire_format = query.get("format", wire.FORMATS[kind][0])[:20].lower()
    if wire_format not in wire.FORMATS[kind]:
        raise _bad_query(
            f"there is no format '{wire_format}'. {suggest(wire_format, wire.FORMATS[kind])}"
        )
    steps = _number(query, "steps", range(limits.SOLVER_STEPS + 1)) if "steps" in query else None
    if kind == "audio":
        rate = _number(query, "rate", (*limits.RATES, *settings.rates))
        channels = _number(
            query, "channels", (*range(1, limits.CHANNELS + 1), settings.channels), "1"
        )
        return Form(kind, rate, channels, steps=steps), wire_format
    width = _number(query, "width", (width for width, _ in settings.sizes))
    height = _number(
        query, "height", (height for other, height in settings.sizes if other == width)
    )
    return Form(kind, limits.FRAME_RATE, size=(width, height), steps=steps), wire_format


def read_text(text: str, known: Fields = _STREAM_FIELDS) -> dict[str, Any]:
    """A mistake here raises `HoplineError`, and need not end the stream."""
    if len(text.encode(errors="replace")) > limits.TEXT_BYTES:
        raise Refusal(
            Close.TOO_LARGE, "too_large", f"a text message is over {limits.TEXT_BYTES} bytes."
        )
    try:
        message = json.loads(text)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or not isinstance(kind := message.get("type"), str):
        raise HoplineError('a text message must be JSON with a type, as {"type": "end"}.')
    if kind not in known:
        raise HoplineError(f"there is no message type '{kind[:40]}'. {suggest(kind[:40], known)}")
    fields = known[kind]
    if message.keys() != {"type", *fields} or any(
        type(message[name]) not in types for name, types in fields.items()
    ):
        wanted = "".join(f', "{name}": {name.upper()}' for name in fields)
        raise HoplineError(f'cannot read this message. Write it as {{"type": "{kind}"{wanted}}}.')
    return message
