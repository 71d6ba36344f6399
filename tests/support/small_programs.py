"""Small Programs that between them use every operation, and a way to run one on noise."""

import numpy as np
import pytest

from hopline.program import ops
from hopline.program.program import COUNTER, Program
from hopline.program.value import FLOAT, INT, constant, reshape

from support.graphs import noise


def given(*shape, name="x", dtype=FLOAT):
    return ops.placeholder("input", name, shape, dtype)


def weights(*shape):
    return constant(noise(*shape, seed=1))


def convolutions():
    """The first history is short, and the second is a ring."""
    x = given(1, 6, 4)
    y = ops.conv(ops.history(x, 2, 2, "short"), weights(20, 3, 3), (1,), (1,), 2).map("tanh")
    z = ops.conv(ops.history(y, 2, 9, "long"), weights(52, 20, 4), (2,), (3,), 1)
    return Program.build([x], [z + weights(1, 52, 1)], {})


def recurrence():
    x, kept, matrix = (
        given(3, 1, 70),
        ops.placeholder("state", "kept", (1, 70), FLOAT),
        weights(70, 70),
    )

    def turn(carried, frames):
        new = (ops.matmul(carried[0], matrix) + frames[0]).map("tanh")
        return [new], [new * 2]

    (last,), (y,) = ops.scan(turn, [kept], [x])
    return Program.build([x], [y], {kept: last})


def look_ups():
    x = given(2, 11)
    rows = ops.take(weights(5, 11), (x * 40).map("int64"))
    padded = ops.pad(ops.narrow(ops.reduce("max", rows, [1]), 2, 1, 5, 2), 2, 1, 2, 0.5)
    count = ops.broadcast(ops.reduce("sum", x > 0, [1]), (3, 2, 1))
    return Program.build([x], [ops.move_axis(padded, 2, 0), count], {})


def sum_stored_transposed():
    """The weights' two axes can be merged only until the weights are laid out anew."""
    x = given(1, 1, 5)
    sums = ops.transpose(reshape(ops.reduce("sum", x * weights(3, 16, 5), [2]), (3, 16)), [1, 0])
    return Program.build([x], [sums, -sums], {})


def attention(rows=1, steps=36, sinks=0, repeats=2, width=12):
    """Two heads of keys and values, each for `repeats` heads of queries, with a bias by distance."""
    x = given(2 * repeats, rows, width)
    counter = ops.placeholder("state", COUNTER, (), INT)

    def cached(new, axis, name):
        shared = reshape(ops.narrow(new, 0, 0, 2), (2, 1, *new.shape[1:]))
        shared = reshape(ops.broadcast(shared, (2, repeats, *new.shape[1:])), new.shape)
        first = ops.broadcast(ops.narrow(shared, axis, 0, 1), ops.resized(new.shape, axis, sinks))
        return ops.concat([first * 0.5, ops.history(shared, axis, steps, name)], axis)

    keys, values = cached(ops.move_axis(x, 1, 2) * 9, 2, "keys"), cached(x + 1, 1, "values")
    exists = counter * rows + constant(np.r_[[0] * sinks, -steps:rows]) >= 0
    scores = ops.matmul(x, keys) + weights(1, rows, sinks + steps + rows) * 9
    scores = reshape(exists, (1, 1, exists.size)).where(scores, -np.inf)
    shares = (scores - ops.reduce("max", scores, [2])).map("exp")
    y = ops.matmul(shares / ops.reduce("sum", shares, [2]), values)
    return Program.build([x], [y], {counter: counter + 1})


PROGRAMS = [attention, convolutions, recurrence, look_ups, sum_stored_transposed]
every_program = pytest.mark.parametrize("build", PROGRAMS, ids=lambda f: f.__name__)


def hops_of_noise(program, count=6):
    return noise(count, *program.inputs["x"].shape, seed=2)


def run(executor, count=6):
    """Each output, with its hops stacked."""
    results = []
    for hop in hops_of_noise(executor.program, count):
        executor.inputs["x"][0] = hop
        executor.step()
        results.append([y[0].copy() for y in executor.outputs])
    return [np.stack(hops) for hops in zip(*results, strict=True)]
