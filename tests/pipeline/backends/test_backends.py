import dataclasses
import re

import numpy as np
import pytest
import torch
from torch import nn

import hopline
from hopline.backends import choice
from hopline.backends.cpu.executor import CpuExecutor
from hopline.backends.cpu.machine import host_target
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, constant

from support.graphs import noise
from support.streams import Net, assert_close, every_backend


@pytest.fixture(scope="module")
def denoiser():
    plan = hopline.load("denoise").plan_at(16000, 1, "native")
    return plan.regions[0].lowered(plan.hop).program


def outputs(executor, hops):
    executor.inputs["end"][:] = 2**40
    executor.inputs["flow.strength"][:] = 1
    results = []
    for hop in hops:
        executor.inputs["input0"][:] = hop
        executor.step()
        results.append(executor.outputs[0].copy())
    return np.stack(results)


@pytest.mark.parametrize("seed", range(25))
def test_native_products_are_right_at_any_shape_and_layout(seed):
    rng = np.random.default_rng(seed)
    batch, rows, depth, columns = (int(rng.choice([1, 2, 7, 16, 33, 100])) for _ in range(4))
    arrays = noise(batch, rows, depth, seed=seed), noise(batch, depth, columns, seed=seed + 99)
    inputs = [
        ops.placeholder("input", name, x.shape, FLOAT) for name, x in zip("ab", arrays, strict=True)
    ]
    turned = ops.placeholder("input", "c", arrays[1].mT.shape, FLOAT)
    lefts, rights = (
        (inputs[0], constant(arrays[0])),
        (inputs[1], constant(arrays[1]), ops.move_axis(turned, 1, 2)),
    )
    executor = CpuExecutor(
        Program.build([*inputs, turned], [ops.matmul(a, b) for a in lefts for b in rights], {}), 1
    )
    for name, array in zip("abc", (*arrays, arrays[1].mT), strict=True):
        executor.inputs[name][:] = array
    executor.step()
    for product in executor.outputs:
        assert_close(product[0], arrays[0] @ arrays[1], 1e-5)


@pytest.mark.parametrize(("lanes", "registers"), [(4, 16), (4, 32), (16, 32)])
def test_kernels_tiled_for_other_processors_agree(lanes, registers, denoiser):
    target = dataclasses.replace(host_target(), lanes=lanes, registers=registers)
    hops = noise(8, 1, 256)
    assert_close(
        outputs(CpuExecutor(denoiser, 1, target), hops),
        outputs(CpuExecutor(denoiser, 1), hops),
    )


@every_backend
def test_a_slot_owes_nothing_to_a_neighbour_fed_nan_or_to_its_last_user(backend, denoiser):
    hops = noise(6, 3, 1, 256)
    alone = outputs(choice.start(backend, denoiser), hops[:, 1])
    executor, spoiled = choice.start(backend, denoiser, 3), hops.copy()
    spoiled[:, 0] = spoiled[:, 2] = np.nan
    assert_close(outputs(executor, spoiled)[:, 1:2], alone)
    executor.reset(0)
    assert_close(outputs(executor, hops[:, [1, 0, 2]])[:, :1], alone)


def test_an_operation_without_a_rule_falls_back_to_torch_and_says_so():
    model, x = (
        Net(lambda conv, x: conv(x).sort(1).values, nn.Conv1d(3, 5, 3)),
        torch.randn(1, 3, 40),
    )
    with pytest.warns(hopline.HoplineWarning, match="only torch has sort"):
        stream = hopline.streamify(model, x)
    assert stream.backend == "torch"
    assert_close(torch.cat([stream(x), stream.flush()], -1), model(x).detach())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("backend", ["cuda", "onnx-cuda"])
def test_a_gpu_backend_never_falls_to_the_cpu(backend):
    with pytest.raises(hopline.HoplineError, match="cuda"):
        hopline.streamify(nn.Tanh(), torch.zeros(1, 9), backend=backend)


@pytest.mark.parametrize(("form", "least", "most"), [("fp16", 1e-6, 2e-3), ("int8", 1e-4, 3e-2)])
@pytest.mark.parametrize("hop", [1, 12])
def test_quantised_weights_say_what_they_cost(form, least, most, hop):
    convs = nn.Conv1d(40, 96, 3), nn.Conv1d(96, 96, 5, groups=2), nn.Linear(96, 77)
    convs[0].weight.data[0], convs[0].weight.data[1] = 0, convs[0].weight[1] * 1e6  # beyond fp16
    mix = torch.randn(70, 77)
    model = Net(lambda a, b, c, x: mix @ c(b(a(x).tanh()).mT).mT, *convs)
    x = torch.randn(1, 40, 60)
    with pytest.warns(hopline.HoplineWarning, match="low precision changes .* on your example"):
        stream = hopline.streamify(model, x, hop=hop, backend=f"native+{form}")
    wanted = model(x).detach()
    error = (torch.cat([stream(x), stream.flush()], -1) - wanted).norm() / wanted.norm()
    assert least < error < most


def test_the_error_of_a_low_precision_is_that_on_the_whole_example():
    """The signal is loud only after more hops than noise is tried for."""
    model, x = Net(lambda conv, x: conv(x).sin(), nn.Conv1d(64, 64, 1)), torch.randn(1, 64, 60)
    x[..., 40:] *= 30
    with pytest.warns(hopline.HoplineWarning, match="on your example") as said:
        stream = hopline.streamify(model, x, backend="native+int8")
    error = (stream(x) - model(x)).abs().max().item()
    assert error > 0.05
    assert float(re.search(r"up to (\S+)", str(said[0].message))[1]) == pytest.approx(error, 0.4)


def test_a_graph_s_audio_is_tried_on_speech():
    with pytest.warns(hopline.HoplineWarning, match=r"up to 0\.\d+ of the peak, on speech"):
        hopline.load("denoise").plan_at(16000, 1, "native+int8")
