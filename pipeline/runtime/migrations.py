"""Brings state that an earlier release saved to today's format. Each step has a fixture."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from hopline.program.program import COUNTER, MIRROR
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array

GAINED_STATE_SINCE_1 = {
    "align_polarity",
    "encode",
    "keyword_probability",
    "loudness",
    "onnx",
    "remove_offset",
    "speech_probability",
    "windowed",
}
"""The types of node that are new in shipped graphs, or keep more than they did."""


def region_from_version_1(
    old: Mapping[str, Array],
    now: Mapping[str, Array],
    streaming: StreamingProgram,
    gaining: Collection[str] = (),
) -> dict[str, Array]:
    """`now` is a snapshot of the same step. `gaining` names the nodes that may have new state.

    New state starts as it does at a signal's beginning. State that belongs to another model keeps
    what does not fit, and so is still refused.
    """
    if "position" not in old:
        return dict(old)
    done, seed, hop, *restarted_at = old["position"].tolist()
    origin = sum(restarted_at)
    new = {**old, "position": np.array([done, seed, hop]), "origin": np.array(origin)}
    for name, array in now.items():
        kind, _, path = name.partition("/")
        is_gained = f".{MIRROR}#" in path or path.replace("#", ".").partition(".")[0] in gaining
        if name == f"state/{COUNTER}":
            new.setdefault(name, np.array((done - origin) // hop + streaming.preroll))
        elif kind == "weights":  # version 1 has no record of them
            new[name] = array
        elif is_gained:
            new.setdefault(name, np.zeros_like(array) if kind == "state" else array)
    return new


def host_from_version_1(
    old: Mapping[str, Array], now: Mapping[str, Array], has_gained: bool
) -> dict[str, Array]:
    return {**now, **old} if has_gained else dict(old)
