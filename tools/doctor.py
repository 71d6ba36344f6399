"""Tries each part that depends on the machine. Nothing is taken on a library's word."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator

from hopline import cache
from hopline.backends import choice
from hopline.errors import HoplineError, HoplineWarning
from hopline.live.realtime import promote_this_thread
from hopline.nodes.media import devices
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT

_CLASHES = (("onnxruntime", "onnxruntime-gpu"), ("opencv-python", "opencv-python-headless"))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _runs(backend: str, package: str, fix: str) -> str:
    x = ops.placeholder("input", "x", (4,), FLOAT)
    program = Program.build([x], [x * x], {})
    try:
        executor = choice.start(choice.choose(backend, program).name, program)
    except HoplineError as error:
        raise HoplineError(f"{str(error).splitlines()[0]}\n{fix}") from None
    executor.inputs["x"][:] = 3
    executor.step()
    if (executor.outputs[0] != 9).any():
        raise HoplineError(f"it computes wrongly.\nReinstall {package}.")
    return f"{package} {_version(package) or _version(package + '-gpu')}"


def _device(side: str) -> str:
    found = devices.find("", side)
    return f"{found['name']}, {found['default_samplerate']:g} Hz"


def _packages() -> str:
    for first, second in _CLASHES:
        if _version(first) and _version(second):
            raise HoplineError(
                f"{first} and {second} overwrite each other's files.\n"
                f"Run: pip uninstall {first} {second} && pip install {second}"
            )
    return "none clash"


def _priority() -> str:
    granted: list[bool] = []
    trial = threading.Thread(target=lambda: granted.append(promote_this_thread()))
    trial.start()
    trial.join()
    if not granted[0]:
        linux = "Give your user rtprio 10 in /etc/security/limits.conf."
        raise HoplineError(
            f"not granted.\n{linux if sys.platform == 'linux' else 'Raise --slack under load.'}"
        )
    return "granted"


def _virtual_microphone() -> str:
    if sys.platform != "linux":
        raise HoplineError("it is for Linux.\nUse BlackHole on macOS, or VB-Cable on Windows.")
    if not shutil.which("pactl"):
        raise HoplineError("pactl is missing.\nInstall pulseaudio-utils.")
    try:
        devices.find("pulse", "output")
    except HoplineError:
        raise HoplineError(
            "PortAudio has no device 'pulse'.\n"
            "Install libasound2-plugins, and start PulseAudio or pipewire-pulse."
        ) from None
    return "pactl and the device 'pulse' are there"


def _cache() -> str:
    with warnings.catch_warnings(action="error", category=HoplineWarning):
        cache.cached("doctor", bytes)
    if not os.access(cache.folder(), os.W_OK):
        raise HoplineError(
            f"{cache.folder()} is read-only.\nSet HOPLINE_CACHE to a folder of your own."
        )
    return str(cache.folder())


_CHECKS: dict[str, Callable[[], str]] = {
    "system": lambda: f"{platform.platform()}, Python {platform.python_version()}",
    "packages": _packages,
    "compile cache": _cache,
    "native backend": lambda: _runs("native", "llvmlite", "Reinstall llvmlite."),
    "onnx backend": lambda: _runs("onnx", "onnxruntime", "Reinstall ONNX Runtime."),
    "cuda backend": lambda: _runs(
        "cuda", "torch", "For a GPU, install NVIDIA's driver and a CUDA build of torch."
    ),
    "onnx-cuda backend": lambda: _runs(
        "onnx-cuda",
        "onnxruntime",
        "For a GPU, install NVIDIA's driver and onnxruntime-gpu[cuda,cudnn].",
    ),
    "PortAudio": lambda: devices.portaudio().get_portaudio_version()[1],
    "microphone": lambda: _device("input"),
    "speaker": lambda: _device("output"),
    "virtual-mic": _virtual_microphone,
    "real-time priority": _priority,
}


def findings() -> Iterator[tuple[str, str, str]]:
    """Each part, whether it works, and the details or the fix."""
    for part, check in _CHECKS.items():
        try:
            yield part, "ok", check()
        except (HoplineError, HoplineWarning) as error:
            yield part, "no", str(error)
        except Exception as error:  # a broken library must not end the examination
            yield (
                part,
                "no",
                f"{type(error).__name__}: {error}\nReinstall Hopline in a new environment.",
            )
