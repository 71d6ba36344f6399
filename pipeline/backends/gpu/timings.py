"""Keeps what was decided by timing a Program on a card, so that it is timed only once."""

from __future__ import annotations

import hashlib
import json
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hopline import cache, gpu
from hopline.program.program import Program

_lock = threading.RLock()  # two timings at once would spoil each other
_known: weakref.WeakKeyDictionary[Program, dict[str, Sequence[Any]]] = weakref.WeakKeyDictionary()


class NotRemembered(Exception):
    """Carries an answer that holds only for this process: a full card may be free tomorrow."""

    def __init__(self, answer: Sequence[Any]) -> None:
        self.answer = answer


def remembered(
    program: Program, question: str, decide: Callable[[], Sequence[Any]]
) -> Sequence[Any]:
    """The answer holds until the Program, the cards, their driver, torch or Hopline changes."""
    with _lock:
        answers = _known.setdefault(program, {})
        if question not in answers:
            digest = program.key or hashlib.sha256(pickle.dumps(program)).hexdigest()
            key = f"{question} {digest} {gpu.identity()} {cache.code_digest()}"
            try:
                answers[question] = json.loads(
                    cache.cached(key, lambda: json.dumps(decide()).encode())
                )
            except NotRemembered as passing:
                answers[question] = passing.answer
        return answers[question]
