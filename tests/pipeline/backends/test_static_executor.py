"""The executor that a GPU runs, proved on the CPU as far as it can be."""

import ctypes
import subprocess
import sys
import wave
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import hopline
from hopline.backends import choice
from hopline.backends.onnx_static import OnnxStaticExecutor
from hopline.backends.torch_executor import TorchDevice, TorchExecutor
from hopline.backends.torch_state import torch_dtype
from hopline.backends.torch_step import TorchStep
from hopline.graph.spec import Spec
from hopline.tools.bench import gpu

from support.graphs import noise, streamed
from support.programs import ROOT, require
from support.streams import assert_close

DEVICES = ["torch", pytest.param("cuda+graph", marks=pytest.mark.gpu)]


class Tape(TorchDispatchMode):
    """Replays the operations that it saw, and nothing else: what a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert all(isinstance(y, torch.Tensor) for y in tree_leaves(result)), (
            f"{func} waits for the device"
        )
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map(lambda x: fresh.get(id(x), x), (args, kwargs))
            fresh.update(
                zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True)
            )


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


@pytest.mark.parametrize("options", [(), ("fp16",)], ids=str)
@pytest.mark.parametrize(
    ("graph", "spec"), [("denoise", Spec.audio(16000, 1)), ("upscale", Spec.video(30, 32, 24))]
)
def test_the_step_runs_on_fake_cuda_tensors_and_holds_no_others(graph, spec, options):
    """A torch built without CUDA cannot fake it, so there they are meta tensors."""
    device = "cuda" if torch.version.cuda else "meta"

    class OnlyOnTheCard(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            given = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            assert all(x.fake_device.type == device for x in given)
            return func(*args, **(kwargs or {}))

    plan = hopline.load(graph).plan_for({"input": spec}, "native")
    program = plan.regions[0].lowered(plan.hop).program
    kinds = [
        ((), np.dtype(bool)),
        *((x.shape, x.dtype) for x in program.inputs.values()),
        *((y.shape, y.dtype) for y in program.outputs),
    ]
    with FakeTensorMode():
        step = TorchStep(program, 2, torch.device(device), options)
        tensors = [
            torch.zeros((2, *shape), dtype=torch_dtype(dtype), device=device)
            for shape, dtype in kinds
        ]
        state = step.state.zeros(2)
        with OnlyOnTheCard() as watch:
            step(*tensors, *state)
    assert watch.calls > 300
    assert (tensors[1].dtype == tensors[-1].dtype == torch.uint8) == (
        graph == "upscale"
    )  # frames move as bytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("half", "most"), [("fp16", 0.01), ("bf16", 0.1)])
def test_half_precision_reports_its_error(device, half, most):
    """It is reported for speech, so it is compared on speech."""
    with wave.open(str(ROOT / "tests/compatibility/version1/speech.wav")) as file:
        x = np.frombuffer(file.readframes(16000), "<i2") / np.float32(2**15)
    graph = hopline.load("denoise")
    with pytest.warns(hopline.HoplineWarning, match="low precision changes its output by up to"):
        (region,) = graph.plan(16000, backend=f"{device}+{half}")["regions"]
    exact = streamed(graph, x, 16000)
    error = (
        abs(streamed(graph, x, 16000, backend=f"{device}+{half}") - exact).max() / abs(exact).max()
    )
    assert 1e-5 < error < most and error / 10 < region["precision_error"] < error * 10


@pytest.mark.parametrize("device", DEVICES)
def test_torch_compile_fuses_the_step(device):
    require("g++")
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3, dilation=2), nn.Tanh()), torch.randn(1, 2, 40)
    stream = hopline.streamify(model, x, hop=4, backend=f"{device}+compile")
    assert_close(torch.cat([stream(x), stream.flush()], -1), model(x).detach())


@pytest.mark.parametrize("backend", ["native+bf16", "cuda+fp61", "torch+fp16+bf16"])
def test_a_wrong_option_is_refused(backend):
    with pytest.raises(hopline.HoplineError, match="fp16"):
        hopline.load("copy").plan(backend=backend)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_a_stream_opened_in_one_of_torchs_modes_is_not_changed_by_it(denoise, device, mode):
    x, kind = noise(3000), "cpu" if device == "torch" else "cuda"
    wanted = streamed(denoise, x, 16000)
    with torch.inference_mode() if mode == "inference" else torch.autocast(kind):
        stream = denoise.open(16000, backend=device)
        inside = stream.push(x[:1500])
    with stream:
        assert_close(np.concatenate([inside, stream.push(x[1500:]), stream.flush()]), wanted)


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


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda+kernels", "cuda+graph"])
@pytest.mark.parametrize("name", ["denoise", "denoise-fast", "widen", "binaural"])
def test_a_gpu_agrees_with_the_cpu(name, backend):
    graph, x = hopline.load(name), noise(8000)
    assert_close(
        streamed(graph, x, 16000, backend=backend), streamed(graph, x, 16000, backend="native")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["upscale", "video-denoise"])
def test_a_gpu_agrees_with_the_cpu_on_video(name):
    assert (
        "within"
        in hopline.testing.check(hopline.load(name), rate=30, size=(64, 48))["cuda backend"]
    )


@pytest.mark.gpu
def test_onnx_runtimes_cuda_provider_agrees_with_the_cpu(denoise):
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    x = noise(8000)
    assert_close(
        streamed(denoise, x, 16000, backend="onnx-cuda"), streamed(denoise, x, 16000), 1e-3
    )


@pytest.mark.long
def test_the_gpu_benchmark_runs_small_on_the_cpu():
    rows = {
        row["case"]: row
        for row in gpu.run(
            ["native", "torch", "torch+bf16", "cuda:9"], 4, (3,), (32, 24), hops=2, compiles=False
        )
    }
    assert float(rows["denoise: torch"]["error"]) < 1e-3
    assert (
        rows["3 denoise streams: torch"]["p99 ms"]
        > 0
        < rows["video-denoise, 32×24: native"]["× eager"]
    )
    assert "cannot run" in rows["denoise: cuda:9"]["error"]
    assert 0 < float(rows["backbone, 5 calls: torch+bf16"]["error"]) < 1


def test_what_make_gpu_runs_needs_no_media_library():
    folders = next(
        line
        for line in (ROOT / "Makefile").read_text().splitlines()
        if line.startswith("GPU_TESTS")
    )
    script = (
        "import sys, pytest\n"
        "sys.modules.update(dict.fromkeys(['av', 'sounddevice', 'cv2', 'h5py', 'pyopencl']))\n"
        "import hopline, hopline.tools.cli\n"
        "[hopline.load(name) for name in ('denoise', 'binaural', 'upscale', 'copy')]\n"
        f"sys.exit(pytest.main(['-q', '--collect-only', '-m', 'gpu', *{folders.split()[2:]}]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
