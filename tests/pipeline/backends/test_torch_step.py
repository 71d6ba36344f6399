"""The step on torch, which `cuda+graph` captures: its tensors, options and modes."""

import wave

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hopline
from hopline.backends.torch_state import torch_dtype
from hopline.backends.torch_step import TorchStep
from hopline.graph.spec import Spec

from support.graphs import noise, streamed
from support.programs import ROOT, require
from support.streams import assert_close

DEVICES = ["torch", pytest.param("cuda+graph", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("options", [(), ("fp16",)], ids=str)
@pytest.mark.parametrize(
    ("graph", "spec"),
    [
        ("denoise", Spec.audio(16000, 1)),
        pytest.param("upscale", Spec.video(30, 32, 24), marks=pytest.mark.long),
    ],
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


@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_torch_compile_fuses_the_step(device):
    require("g++")
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3, dilation=2), nn.Tanh()), torch.randn(1, 2, 40)
    stream = hopline.streamify(model, x, hop=4, backend=f"{device}+compile")
    assert_close(torch.cat([stream(x), stream.flush()], -1), model(x).detach())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_a_stream_opened_in_one_of_torchs_modes_is_not_changed_by_it(device, mode):
    denoise = hopline.load("denoise")
    x, kind = noise(3000), "cpu" if device == "torch" else "cuda"
    wanted = streamed(denoise, x, 16000)
    with torch.inference_mode() if mode == "inference" else torch.autocast(kind):
        stream = denoise.open(16000, backend=device)
        inside = stream.push(x[:1500])
    with stream:
        assert_close(np.concatenate([inside, stream.push(x[1500:]), stream.flush()]), wanted)
