"""Turns an unforeseen exception inside the compiler into a refusal that names the model's line."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hopline.compiler.refusal import REWRITE
from hopline.compiler.tracing.call_sites import is_in_library
from hopline.errors import Blocker, NotStreamable

UNFORESEEN = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
"""What Python, NumPy and torch raise. The compiler's own exceptions are none of these."""

_REMEDY = f"{REWRITE} This is also a fault in Hopline: please report it."


def fault(error: BaseException, operation: str = "it", source: str = "") -> Blocker:
    """Without a `source`, it is the model's line at which the exception was raised, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    in_model = [frame for frame in frames if not is_in_library(frame.filename)]
    if not source:
        source = f"{in_model[-1].filename}:{in_model[-1].lineno}" if in_model else "the model"
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
    said = str(error).partition("\n")[0]
    reason = f"runs offline, but fails in the compiler ({type(error).__name__} at {place}: {said})"
    return Blocker(operation, source, reason, _REMEDY)


@contextmanager
def refusing_on_faults() -> Iterator[None]:
    try:
        yield
    except UNFORESEEN as error:
        raise NotStreamable([fault(error, source="the model")]) from error
