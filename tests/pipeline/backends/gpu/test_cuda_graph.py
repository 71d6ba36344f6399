"""What can be shown of the code around CUDA without a card. The `gpu` tests here need one."""

import contextlib
import gc
import itertools
import subprocess
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hopline
from hopline import gpu
from hopline.backends.gpu import cuda_graph
from hopline.backends.gpu.cuda_graph import CudaGraphDevice

from support.graphs import noise, streamed
from support.programs import forked_python, require
from support.streams import assert_close

DRIVER = """
#include <stdio.h>
#include <string.h>
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Card%d", device); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device, 16); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = (void *)(0x7f0000000000 + flags); return 0; }
"""
SETTINGS = """
import torch
from hopline.gpu import true_float32

b = torch.backends

def readings():
    found = [x.fp32_precision for x in (b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)]
    for legacy in (lambda: b.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(legacy())
        except RuntimeError:
            found.append("raises")
    return found

for setting in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
]:
    exec(setting)
    before, first, second = readings(), true_float32(), true_float32()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)  # as another thread would, while this one is still capturing
    assert b.cudnn.conv.fp32_precision == b.cuda.matmul.fp32_precision == "ieee", setting
    second.__exit__(None, None, None)
    assert readings() == before, setting
"""


def test_tf32_is_turned_off_and_the_users_settings_come_back():
    """In a process of its own, since some of these settings cannot be undone."""
    done = subprocess.run([*forked_python(), "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("status", [0, 100])
def test_cards_are_found_and_streams_made_through_the_driver(status, tmp_path, monkeypatch):
    require("gcc")
    build = [
        "gcc",
        "-shared",
        "-fPIC",
        f"-DSTATUS={status}",
        "-o",
        tmp_path / "driver.so",
        "-xc",
        "-",
    ]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(gpu, "_DRIVER", str(tmp_path / "driver.so"))
    both = [f"Card0 ({'00' * 16})", f"Card1 ({'01' * 16})"]
    assert gpu.cards.__wrapped__() == ([] if status else both)
    assert gpu.create_stream() == 0x7F0000000001  # all 64 bits, and the flag for non-blocking


def test_a_card_that_torch_has_no_kernels_for_is_unusable(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, consider")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(gpu, "cards", lambda: ["an old card"])
    with pytest.raises(
        hopline.HoplineError, match=r"this card \(CUDA error: no kernel image is available\)"
    ):
        hopline.load("copy").plan(backend="cuda+graph")


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for torch.cuda, and notes each call that would break a capture on a card."""
    cuda = types.SimpleNamespace(capturing=False, broken=[], live_graphs=0, on_wait=tuple)
    addresses = itertools.count(1)

    def forbidden_in_a_capture(what):
        if cuda.capturing:
            cuda.broken.append(what)

    class Stream:
        def __init__(self, address):
            self.cuda_stream = address

        def synchronize(self):
            cuda.on_wait()

    class Graph:
        def __init__(self):
            cuda.live_graphs += 1

        def replay(self):
            pass

        def __del__(self):
            cuda.live_graphs -= 1
            forbidden_in_a_capture("a graph ended")

    @contextlib.contextmanager
    def capture(*_, **__):
        forbidden_in_a_capture("another capture began")
        cuda.capturing = True
        yield
        cuda.capturing = False

    stand_ins = {
        "synchronize": lambda: forbidden_in_a_capture("the whole card was waited for"),
        "device": contextlib.nullcontext,
        "graph_pool_handle": tuple,
        "ExternalStream": Stream,
        "CUDAGraph": Graph,
        "graph": capture,
        "stream": contextlib.nullcontext,
        "Event": lambda: types.SimpleNamespace(record=id, synchronize=tuple),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(gpu, "create_stream", lambda: next(addresses))
    monkeypatch.setattr(cuda_graph, "_spare", [])
    yield cuda
    gc.collect()


def captured(work=tuple):
    device = CudaGraphDevice(0)
    with device.building():
        return device, device.capture(work)


def addresses(devices):
    return [stream.cuda_stream for device in devices for stream in device.streams.values()]


def test_threads_take_turns_to_capture(cuda):
    together = threading.Barrier(4)

    def open_one(_):
        together.wait()
        return captured(lambda: time.sleep(0.01))

    with ThreadPoolExecutor(4) as threads:
        assert len([*threads.map(open_one, range(4))]) == 4
    assert not cuda.broken


def test_devices_never_share_a_stream_and_leave_theirs_to_later_ones(cuda):
    devices = [CudaGraphDevice(0) for _ in range(40)]
    assert len(set(used := addresses(devices))) == 120
    del devices[10:]
    devices += [CudaGraphDevice(0) for _ in range(30)]
    assert sorted(addresses(devices)) == sorted(used)


def test_a_graph_lasts_as_long_as_its_step_and_never_ends_inside_a_capture(cuda):
    steps = [captured()[1]]
    assert cuda.live_graphs == 1
    kept = captured(lambda: cuda.capturing and steps.clear())
    assert not steps and not cuda.broken and cuda.live_graphs == 1
    del kept
    assert cuda.live_graphs == 0


def test_a_dropped_device_keeps_its_memory_until_its_streams_are_done(cuda, monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda size, **_: torch.empty(size))
    device, step = captured()
    memory, was_kept = weakref.ref(device.memory(8)), []
    cuda.on_wait = lambda: was_kept.append(memory() is not None and cuda.live_graphs == 1)
    del device, step
    assert was_kept == [True] * 3 and memory() is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda+graph", "cuda+kernels"])
def test_a_long_lived_stream_is_unharmed_by_many_that_other_threads_open_and_close(backend):
    graph, x = hopline.load("denoise"), noise(64 * 256)
    wanted = streamed(graph, x, 16000, backend="native")
    with graph.open(16000, backend=backend) as stream, ThreadPoolExecutor(4) as threads:
        parts = []
        for chunk in np.split(x, 16):
            others = [
                threads.submit(streamed, graph, x, 16000, backend=f"cuda+{way}")
                for way in ("graph", "kernels", "graph")
            ]
            parts.append(stream.push(chunk))
            for other in others:
                assert_close(other.result(), wanted, 1e-3)
        assert_close(np.concatenate([*parts, stream.flush()]), wanted, 1e-3)
