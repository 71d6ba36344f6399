"""Tries each part that depends on the machine. Nothing is taken on a library's word."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from hopline import cache, gpu
from hopline.backends import choice
from hopline.backends.gpu import cuda_ways
from hopline.errors import HoplineError, HoplineWarning
from hopline.extras import install_command, installed_builds
from hopline.live.realtime import promoted
from hopline.media import camera, devices, virtual_camera
from hopline.models.voice import espeak
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, constant


def _versions(*packages: str) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def _runs(backend: str, *packages: str) -> str:
    """A convolution and a product, since a GPU loads cuDNN and cuBLAS only when they are used."""
    x = ops.placeholder("input", "x", (1, 2, 6), FLOAT)
    sums = ops.conv(x, constant(np.ones((2, 2, 3))), (1,), (1,), 1)
    program = Program.build([x], [ops.matmul(sums, constant(np.ones((4, 2))))], {})
    executor = choice.start(backend, program)
    executor.inputs["x"][:] = 1
    executor.step()
    if not np.allclose(executor.outputs[0], 24):
        raise HoplineError(f"it computes wrongly.\nReinstall {', '.join(packages)}.")
    return _versions(*packages)


def _runs_on_card(backend: str, way: str, *packages: str) -> str:
    if reason := cuda_ways.why_unusable([way]):
        torch_too = ", and a torch built for that card" if way == "graph" else ""
        raise HoplineError(f"{reason}.\nFor an NVIDIA card, install its driver{torch_too}.")
    return _runs(backend, *packages)


def _numbered(backend: str, devices: Iterable[str]) -> str:
    """Each with the name that picks it."""
    return "; ".join(f"{backend}:{number} is {device}" for number, device in enumerate(devices))


def _cuda_devices() -> str:
    if not gpu.cards():
        raise HoplineError("NVIDIA's driver is missing, or finds no card.")
    return _numbered("cuda", gpu.cards())


def _opencl_devices() -> str:
    choice.require_usable("opencl")
    from hopline.backends.gpu import opencl

    return _numbered("opencl", map(opencl.description, opencl.devices()))


def _opencv() -> str:
    return f"OpenCV {camera.opencv().__version__}"


def _virtual_camera() -> str:
    device = virtual_camera.find("camera")
    return f"'{device.label}', {device.path}"


def _device(side: str) -> str:
    found = devices.find("", side)
    return f"{found['name']}, {found['default_samplerate']:g} Hz"


def _packages() -> str:
    # Of each pair of builds, these are the one that does all that the other does.
    for extra in ("onnx-gpu", "opencv"):
        if len(builds := installed_builds(extra)) > 1:
            raise HoplineError(
                f"{' and '.join(builds)} overwrite each other's files.\n"
                f"Run:  {install_command(extra)}"
            )
    return "none clash"


def _priority() -> str:
    granted: list[bool] = []

    def ask() -> None:
        with promoted() as is_granted:
            granted.append(is_granted)

    trial = threading.Thread(target=ask)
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
    "native backend": lambda: _runs("native", "llvmlite"),
    "onnx backend": lambda: _runs("onnx", *installed_builds("onnx")),
    "CUDA devices": _cuda_devices,
    "cuda backend, kernels": lambda: _runs_on_card("cuda+kernels", "kernels", "cuda-bindings"),
    "cuda backend, graph": lambda: _runs_on_card("cuda+graph", "graph", "torch"),
    "onnx-cuda backend": lambda: _runs_on_card("onnx-cuda", "graph", *installed_builds("onnx-gpu")),
    "OpenCL devices": _opencl_devices,
    "opencl backend": lambda: _runs("opencl", "pyopencl"),
    "camera library": _opencv,
    "virtual camera": _virtual_camera,
    "PortAudio": lambda: devices.portaudio().get_portaudio_version()[1],
    "microphone": lambda: _device("input"),
    "speaker": lambda: _device("output"),
    "virtual-mic": _virtual_microphone,
    "espeak-ng, for speak": espeak.find_program,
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
            fix = "Reinstall Hopline in a new environment."
            yield part, "no", f"{type(error).__name__}: {error}\n{fix}"
