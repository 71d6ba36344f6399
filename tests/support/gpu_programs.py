"""A tiny Program with every kind of loop nest, and a way to run one as a pool would."""

import numpy as np

from hopline.codegen.gpu_passes import GpuTarget
from hopline.program import ops
from hopline.program.functions import POINTWISE
from hopline.program.program import Program
from hopline.program.value import BYTE, FLOAT, cast, reshape

from support.graphs import noise
from support.small_programs import given, weights

# On these, a tiny nest is tiled or split as a large one is on a card. Shared memory holds only
# some of the scratch, and on the second target most nests need the grid.
ONE_BLOCK = GpuTarget(block_threads=8, shared_bytes=256, grid_threads=16)
GRID = GpuTarget(block_threads=8, shared_bytes=256, grid_threads=16, most_block_work=200)


def every_kind():
    x = given(1, 4, 6)
    short = ops.conv(ops.history(x, 2, 2, "short"), weights(8, 2, 3), (1,), (1,), 2).map("tanh")
    ring = ops.conv(ops.history(short, 2, 9, "ring"), weights(12, 8, 4), (2,), (3,), 1)
    kept, matrix = ops.placeholder("state", "kept", (1, 12), FLOAT), weights(12, 12)

    def inner_turn(carried, _):
        return [(ops.matmul(carried[0], matrix) + 0.1).map("sin")], []

    def turn(carried, frames):
        (twice,), _ = ops.scan(inner_turn, [carried[0] + frames[0]], [weights(2, 1)])
        return [twice], [twice * 2]

    (last,), (turns,) = ops.scan(turn, [kept], [ops.move_axis(ring, 2, 0)])
    rows = ops.take(weights(5, 3), (x * 40).map("int64"))
    joined = ops.pad(reshape(rows, (1, 72)), 1, 2, 5, 0.5)  # 79 long, so a split leaves a rest
    sums = [ops.reduce(kind, joined, [1]) for kind in ("sum", "max")]
    count = ops.reduce("sum", x > 0, [2])
    in_doubles = (x.map("float64") * 1e-60).map("sqrt") * 1e30
    pixels = (x.map("abs") * 500).map("min", 255).map("round")
    outputs = [turns, *sums, count, (x > 0).where(in_doubles, 1)]
    outputs.append(cast(pixels, BYTE))
    return Program.build([x], outputs, {kept: last})


def results_in_a_pool(executor, hops=5):
    """Each output for noise, with its active slots' hops stacked.

    One slot rests at each hop. Then the first slot's state moves to the last, and it starts anew.
    """
    results, shape = [], executor.inputs["x"].shape
    for hop in range(hops):
        executor.inputs["x"][:] = noise(*shape, seed=hop)
        executor.active[:] = np.arange(executor.slots) != hop % executor.slots
        if hop == hops - 2:
            executor.write_state(executor.slots - 1, executor.read_state(0))
            executor.reset(0)
        executor.step()
        results.append([y[executor.active] for y in executor.outputs])
    return [np.concatenate(each) for each in zip(*results, strict=True)]


def every_function():
    """Each pointwise function and each cast, in each dtype that it takes."""
    dtypes = ("bool", "int64", "float32", "float64")
    inputs = {
        (name, d): given(3, name=f"{name} {d}", dtype=np.dtype(d)) for name in "ab" for d in dtypes
    }
    outputs = [inputs["a", old].map(new) for old in dtypes for new in dtypes]
    for name, function in POINTWISE.items():
        for dtype in ["int64"] if name in ("quotient", "shift") else function.operands.value:
            a, b = inputs["a", dtype], inputs["b", dtype]
            operands = [inputs["a", "bool"], a, b] if name == "where" else [a, b][: function.arity]
            outputs.append(operands[0].map(name, *operands[1:]))
    return Program.build(inputs.values(), outputs, {})
