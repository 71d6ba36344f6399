import dataclasses

import numpy as np
import pytest

import hopline
from hopline.backends import choice
from hopline.backends.cpu.executor import CpuExecutor
from hopline.backends.cpu.machine import host_target
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, constant

from support.graphs import noise
from support.streams import assert_close, every_backend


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


@pytest.mark.long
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
