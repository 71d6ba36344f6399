"""The packages that only some commands need."""

from __future__ import annotations

import importlib.util

from hopline.errors import HoplineError


def require_extra(extra: str, user: str, *modules: str) -> None:
    for name in (name for name in modules if not importlib.util.find_spec(name)):
        raise HoplineError(
            f"{user} needs {name}.\nIn Hopline's folder, run:  pip install '.[{extra}]'"
        )
