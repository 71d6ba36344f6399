"""The `cuda` backend has two ways to run a step, and takes the faster.

`kernels` are generated, and need few launches. `graph` is torch under a CUDA graph, whose
libraries are the faster at large matrices. Every start imports this module, so it imports the code
of each way only where that is used.
"""

from __future__ import annotations

import functools
import importlib.util
import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from hopline import gpu
from hopline.backends.executor import Executor
from hopline.backends.gpu.timings import NotRemembered, remembered
from hopline.extras import install_command
from hopline.program.program import Program

WAYS = {"kernels": "generated kernels", "graph": "torch under a CUDA graph"}
_WARM_HOPS, _TIMED_HOPS = 2, 12


class Way(NamedTuple):
    """A key of `WAYS`, and the reason for it that `hopline plan` shows."""

    name: str
    why: str


def asked_for(options: Sequence[str]) -> list[str]:
    """The ways that a backend's options leave. Only torch has half precision and `compile`."""
    return ["kernels"] if "kernels" in options else ["graph"] if options else list(WAYS)


def why_unusable(ways: Sequence[str], card: int = 0) -> str | None:
    """None if any of these ways can run."""
    reasons = []
    for way in ways:
        if (reason := _why_not(way, card)) is None:
            return None
        reasons.append(reason)
    return "; and ".join(dict.fromkeys(reasons))


def _why_not(way: str, card: int) -> str | None:
    if not (cards := gpu.cards()):
        return "NVIDIA's driver is missing, or finds no CUDA device"
    if card >= len(cards):
        return f"there is no CUDA device {card}, only {', '.join(map(str, range(len(cards))))}"
    return gpu.why_unusable(card) if way == "graph" else _why_no_kernels(card)


@functools.cache
def _why_no_kernels(card: int) -> str | None:
    missing = f"generated kernels need the `cuda` extra (run:  {install_command('cuda')})"
    if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.bindings"):
        return missing
    from hopline.backends.gpu import cuda_driver

    try:
        return cuda_driver.why_unusable(card)
    except cuda_driver.DriverError as error:
        return str(error)
    except RuntimeError:  # which is how the bindings say that NVRTC's library is not there
        return missing


def pick(program: Program, slots: int, card: int, options: Sequence[str]) -> Way:
    """At least one of the ways that `options` leave must be usable."""
    from hopline.backends.gpu.generated import obstacle

    if len(ways := asked_for(options)) == 1:
        return Way(ways[0], WAYS[ways[0]])
    if reason := _why_not("kernels", card) or obstacle(program, has_float64=True):
        return _only("graph", reason)
    if not program.multiply_adds:
        return _only("kernels", "it has no matrices")
    # Whether torch works is asked only while timing, which spares later starts its import.
    return Way(*remembered(program, f"way {slots} {card}", lambda: _timed(program, slots, card)))


def _only(way: str, reason: str) -> Way:
    return Way(way, f"{WAYS[way]}, since {reason}")


def _timed(program: Program, slots: int, card: int) -> Way:
    if reason := _why_not("graph", card):
        raise NotRemembered(_only("kernels", reason))
    seconds = {}
    for way, other in zip(WAYS, reversed(WAYS), strict=True):
        try:
            seconds[way] = _seconds_a_hop(start(way, program, slots, card))
        except Exception as error:  # such as too little memory; torch's errors share no base
            reason = f"{WAYS[way]} failed: {gpu.first_line(error)}"
            raise NotRemembered(_only(other, reason)) from error
    (fast, least), (slow, most) = sorted(seconds.items(), key=lambda pair: pair[1])
    return Way(
        fast, f"{WAYS[fast]} at {least * 1000:.2f} ms a hop, and {WAYS[slow]} at {most * 1000:.2f}"
    )


def _seconds_a_hop(executor: Executor) -> float:
    times = []
    for _ in range(_WARM_HOPS + _TIMED_HOPS):
        began = perf_counter()
        executor.step()
        times.append(perf_counter() - began)
    return statistics.median(times[_WARM_HOPS:])


def start(
    way: str, program: Program, slots: int, card: int, options: Sequence[str] = ()
) -> Executor:
    if way == "kernels":
        from hopline.backends.gpu.cuda_driver import CudaDevice
        from hopline.backends.gpu.kernel_executor import KernelExecutor

        return KernelExecutor(program, slots, CudaDevice(card))
    from hopline.backends.gpu.cuda_graph import CudaGraphDevice
    from hopline.backends.torch_executor import TorchExecutor

    return TorchExecutor(program, slots, CudaGraphDevice(card), options)
