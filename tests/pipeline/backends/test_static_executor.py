"""The executor that a GPU runs, proved on the CPU as far as it can be."""

import ctypes
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hopline
from hopline.backends import choice
from hopline.backends.onnx_static import OnnxStaticExecutor
from hopline.backends.torch_executor import TorchDevice, TorchExecutor

from support.graphs import noise, streamed
from support.streams import assert_close


class Tape(TorchDispatchMode):
    """Replays the operations that it saw, and nothing else: what a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert isinstance(result, torch.Tensor), f"{func} waits for the device"
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh = {}

        def current(x):
            return [*map(current, x)] if isinstance(x, list) else fresh.get(id(x), x)

        for func, args, kwargs, result in self.calls:
            named = {name: current(x) for name, x in kwargs.items()}
            fresh[id(result)] = func(*map(current, args), **named)


class PretendGpu(TorchDevice):
    """Queued work runs late and in a random order, as far as the events allow. Steps are tapes."""

    depth = 2

    def __init__(self, heeds_events=True):
        self.queues = {name: deque() for name in ("upload", "compute", "download")}
        self.events, self.done, self.heeds_events = {}, {None}, heeds_events
        self.rng = np.random.default_rng(0)
        self.captures = self.launches = self.waits = self.overlaps = 0

    def enqueue(self, queue, work, after=None, event=None):
        self.overlaps += queue == "upload" and bool(self.queues["compute"])
        self.events[event] = token = object()
        self.queues[queue].append(
            (work, self.events[after] if after and self.heeds_events else None, token)
        )

    def wait(self, event):
        self.waits += 1
        while self.events[event] not in self.done:
            ready = [queue for queue in self.queues.values() if queue and queue[0][1] in self.done]
            work, _, token = ready[self.rng.integers(len(ready))].popleft()
            with torch.no_grad():
                work()
            self.done.add(token)

    def capture(self, work):
        self.captures += 1
        with torch.no_grad(), Tape() as tape:
            work()

        def replay():
            self.launches += 1
            tape.replay()

        return replay


@pytest.fixture
def pretend(monkeypatch):
    """Makes every region run on a pretend GPU, and returns the list of them."""

    def install(executor=TorchExecutor, **options):
        devices, start = [], choice.start

        def on_pretend_gpu(backend, program, slots=1):
            if backend != "onnx":
                return start(backend, program, slots)
            devices.append(PretendGpu(**options))
            return executor(program, slots, devices[-1])

        monkeypatch.setattr(choice, "start", on_pretend_gpu)
        return devices

    return install


@pytest.fixture(scope="module")
def denoise():
    return hopline.load("denoise", steps=2)


def test_a_hop_is_one_launch_and_one_wait_and_transfers_overlap(denoise, pretend):
    x, devices = noise(20 * 256), pretend()
    with denoise.open(16000, backend="onnx") as stream:
        (device,) = devices
        first = stream.push(x[:256])
        device.launches = device.waits = device.captures = 0
        y = np.append(first, stream.push(x[256:]))
        assert (device.launches, device.waits, device.captures) == (19, 19, 0)
    assert device.overlaps > 10
    assert_close(y, streamed(denoise, x, 16000)[: len(y)])


def test_the_pretend_gpu_shows_a_missing_wait(denoise, pretend):
    x, _ = noise(20 * 256), pretend()
    expected = streamed(denoise, x, 16000)
    # A backend is verified only on its first run, which would refuse the faulty GPU at once.
    assert_close(streamed(denoise, x, 16000, backend="onnx"), expected)
    pretend(heeds_events=False)
    with pytest.raises(AssertionError):
        assert_close(streamed(denoise, x, 16000, backend="onnx"), expected)


@pytest.mark.parametrize("executor", [TorchExecutor, OnnxStaticExecutor])
def test_streams_come_and_go_with_nothing_captured_after_the_start(executor, denoise, pretend):
    signals, devices = noise(6, 3000), pretend(executor)
    with denoise.open_pool(5, 16000, backend="onnx", realtime=False) as pool:
        captures, streams = devices[0].captures, [pool.open()]
        heard = [streams[0].push(signals[0, :1000])]
        streams += [pool.open() for _ in range(4)]
        heard += pool.push(streams, [signals[0, 1000:], *signals[1:5]])[:1]
        state, last = streams[4].save_state(), streams[4].flush()
        streams[1].close()
        (again := pool.open()).load_state(state)
        assert_close(again.flush()[0], last)
        assert_close(
            np.concatenate([*heard, streams[0].flush()]), streamed(denoise, signals[0], 16000)
        )
        assert devices[0].captures == captures


def test_an_input_that_onnx_runtime_copies_when_it_is_bound_is_never_stale(
    denoise, pretend, monkeypatch
):
    """It does so for the input of an operation that has no CUDA kernel."""
    import onnxruntime

    def bind_a_copy(binding, name, device, index, element, shape, address):
        content = ctypes.string_at(address, np.empty(shape, element).nbytes)
        copies[id(binding), name] = np.frombuffer(content, element).reshape(shape)
        binding.bind_cpu_input(name, copies[id(binding), name])

    x, copies = noise(20 * 256), {}
    pretend(OnnxStaticExecutor)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", bind_a_copy)
    assert_close(streamed(denoise, x, 16000, backend="onnx"), streamed(denoise, x, 16000))
    assert copies
