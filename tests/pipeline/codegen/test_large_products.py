"""Products whose weights or signals are too large for the cache, which are tiled in other ways."""

import numpy as np
import pytest

from hopline.backends import choice
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.prefetch import prefetch_for
from hopline.codegen.expressions import reads
from hopline.codegen.loops import nests_in
from hopline.codegen.target import Target
from hopline.program import ops
from hopline.program.program import Program

from support.graphs import noise
from support.small_programs import given, run, weights
from support.streams import assert_close

AVX2 = Target.for_cpu("x86_64-unknown-linux-gnu", "+avx2,+fma")


def product_in(program):
    return next(nest for nest in nests_in(cpu_schedule(program, AVX2).body) if nest.multiply_adds)


def assert_right(program):
    assert_close(*(run(choice.start(name, program), 2)[0] for name in ("native", "torch")), 1e-5)


@pytest.mark.parametrize(("outputs", "streams"), [(576, 4), (1528, 4), (1195, 5), (1193, None)])
def test_one_row_reads_its_weights_as_long_streams_alone_and_in_a_pool(outputs, streams):
    x = given(1, 130)
    program = Program.build([x], [ops.matmul(x, weights(130, outputs)) + weights(1, outputs)], {})
    assert product_in(program).shape == ((outputs // streams, streams) if streams else (outputs,))
    assert_right(program)
    for backend in ("native", "native+int8"):
        pool, lone = choice.start(backend, program, 7), choice.start(backend, program)
        pool.inputs["x"][:] = noise(7, 1, 130)
        pool.step()
        for given_row, found in zip(pool.inputs["x"], pool.outputs[0], strict=True):
            lone.inputs["x"][0] = given_row
            lone.step()
            assert np.array_equal(found, lone.outputs[0][0])


def test_many_rows_fetch_each_line_of_the_next_tile():
    x = given(48, 200)
    program = Program.build([x], [ops.matmul(x, weights(200, 192))], {})
    assert_right(program)
    nest = product_in(program)
    _, ahead, place = prefetch_for(nest)
    rows = np.arange(0, 48, nest.axes[nest.row_axis].tile) * place.stride(nest.row_axis)
    lines = (rows[:, None] + np.arange(200) * place.inner[0]) // 64
    assert ahead == nest.axes[nest.vector_axis].tile * 200 * 4
    assert set(range(ahead // 64 - 1)) <= set(lines.flat)


@pytest.mark.parametrize("kind", ["conv", "matmul"])
def test_a_signal_with_time_innermost_is_packed(kind):
    x = given(1, 130, 141)
    if kind == "conv":
        y = ops.conv(x, weights(100, 130, 3), (1,), (2,), 1)
    else:
        y = ops.matmul(weights(260, 130), x)
    program = Program.build([x], [y, x * 2], {})
    assert_right(program)
    signal = next(read for read in reads(product_in(program).fold) if not read.is_packable)
    assert signal.inner[-1] == 1
