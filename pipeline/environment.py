"""Environment variables that are set for a moment, for libraries that take no other setting."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class _Override:
    """A variable that is set at present, and how many `with` blocks rely on that."""

    value: str
    before: str | None
    users: int = 0


_overrides: dict[str, _Override] = {}
_changed = threading.Condition()


@contextmanager
def with_variable(name: str, value: str) -> Iterator[None]:
    """All threads share the environment, so one that wants another value waits for its turn."""
    with _changed:
        _changed.wait_for(lambda: name not in _overrides or _overrides[name].value == value)
        override = _overrides.get(name) or _Override(value, os.environ.get(name))
        os.environ[name], _overrides[name] = value, override
        override.users += 1
    try:
        yield
    finally:
        with _changed:
            override.users -= 1
            if not override.users:
                _restore(name)


def _restore(name: str) -> None:
    if (before := _overrides.pop(name).before) is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = before
    _changed.notify_all()
