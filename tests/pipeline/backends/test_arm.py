"""The code for Arm's NEON, run under an emulator against the torch backend or this CPU."""

import numpy as np
import pytest

import hopline
from hopline.backends import choice
from hopline.program import ops
from hopline.program.functions import POINTWISE
from hopline.program.program import Program

from support.emulated import run_on_arm
from support.graphs import noise
from support.small_programs import every_program, given, weights
from support.streams import assert_close


def on_both(program, backend, folder, slots=1, count=6, fixed=None):
    """Pairs of each output on Arm and on a backend here."""
    executor, hops, wanted = choice.start(backend, program, slots), [], []
    for hop in range(count):
        for name, buffer in executor.inputs.items():
            buffer[:] = (fixed or {}).get(name, noise(*buffer.shape, seed=hop))
        hops.append({name: buffer.copy() for name, buffer in executor.inputs.items()})
        executor.step()
        wanted.append([y.copy() for y in executor.outputs])
    found = run_on_arm(program, hops, folder, choice.precision_of(backend))
    return zip(found, map(np.stack, zip(*wanted, strict=True)), strict=True)


@every_program
def test_every_operation(build, tmp_path):
    for found, wanted in on_both(build(), "torch", tmp_path, count=45):
        assert_close(found, wanted)


def test_every_function_of_floats(tmp_path):
    signal, results = given(2, 203), []
    for name, row in POINTWISE.items():
        if "float32" in row.operands.value and name not in ("where", "quotient", "shift"):
            x = signal.map("abs") * 20 if name in ("sqrt", "log", "pow") else signal * 20
            results.append(x.map(name, *[signal * -7] * (row.arity - 1)))
    program = Program.build([signal], results, {})
    for found, wanted in on_both(program, "torch", tmp_path, count=1):
        np.testing.assert_allclose(found * 1.0, wanted * 1.0, 1e-4, 1e-5)


@pytest.mark.parametrize("backend", ["native", "native+fp16", "native+int8"])
@pytest.mark.parametrize(("rows", "slots"), [(1, 1), (13, 1), (1, 15)])
def test_products_at_each_precision(backend, rows, slots, tmp_path):
    x = given(rows, 257)
    program = Program.build([x], [ops.matmul(x, weights(257, 203))], {})
    for found, wanted in on_both(program, backend, tmp_path, slots, count=1):
        assert_close(found, wanted, 1e-6)


@pytest.mark.long
def test_the_denoiser(tmp_path):
    plan = hopline.load("denoise").plan_at(16000, 1, "native")
    streaming = plan.regions[0].lowered(plan.hop)
    fixed = streaming.steady_inputs
    for found, wanted in on_both(streaming.program, "native", tmp_path, fixed=fixed):
        assert_close(found, wanted)
