"""The packages that only some commands need, and the command that adds them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import shlex
import sys

from hopline.errors import HoplineError

# The builds in each group have the same module name, so they overwrite each other's files.
_ONNX_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_OPENCVS = (
    "opencv-python",
    "opencv-python-headless",
    "opencv-contrib-python",
    "opencv-contrib-python-headless",
)
_BUILDS = {
    "onnx": _ONNX_RUNTIMES,
    "onnx-gpu": _ONNX_RUNTIMES,
    "opencv": _OPENCVS,
    "opencv-headless": _OPENCVS,
}


def require_extra(extra: str, user: str, *modules: str) -> None:
    """Raises unless `modules` are installed. Whichever package brought them will do."""
    for module in modules:
        if not importlib.util.find_spec(module):
            raise missing_extra(extra, user, module)


def missing_extra(extra: str, user: str, needed: str) -> HoplineError:
    return HoplineError(
        f"{user} needs {needed}, from the `{extra}` extra.\nRun:  {install_command(extra)}"
    )


def installed_builds(extra: str) -> list[str]:
    """Where the library of an extra comes in several builds, those that are installed."""
    builds = _BUILDS.get(extra, ())
    return [name for name in builds if any(importlib.metadata.distributions(name=name))]


def install_command(extra: str) -> str:
    """It works in any folder and shell session, since it names this Python and the libraries
    themselves. A build that the extra would overwrite is removed first.
    """
    pip = f"{_quoted(sys.executable)} -m pip"
    install = " ".join([pip, "install", *map(_quoted, _requirements(extra))])
    if builds := installed_builds(extra):
        return f"{pip} uninstall {' '.join(builds)} --yes && {install}"
    return install


def _requirements(extra: str) -> list[str]:
    found: list[str] = []
    for line in importlib.metadata.requires("hopline") or []:
        requirement, _, marker = line.partition("; ")
        if marker != f'extra == "{extra}"':
            continue
        if requirement.startswith("hopline["):
            for included in requirement.removeprefix("hopline[").removesuffix("]").split(","):
                found += _requirements(included)
        else:
            found.append(requirement)
    return found


def _quoted(word: str) -> str:
    return f'"{word}"' if sys.platform == "win32" else shlex.quote(word)
