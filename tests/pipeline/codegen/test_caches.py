"""Attention's caches on the CPU: stored once, read as far as they are filled, and saved in order."""

import numpy as np
import pytest
import torch

import hopline
from hopline.backends import choice
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.machine import host_target
from hopline.codegen.caches import Cache, with_caches
from hopline.codegen.loops import nests_in
from hopline.codegen.memory import lay_out
from hopline.program import ops
from hopline.program.program import Program

from support.small_programs import attention, given, run, weights
from support.streams import assert_close, assert_streams

SHAPES = [
    {},
    {"steps": 5, "repeats": 1},
    {"steps": 63, "width": 64, "repeats": 3},
    {"steps": 40, "sinks": 3},
    {"steps": 50, "rows": 3, "width": 1},
    {"steps": 70, "rows": 17, "sinks": 2, "width": 33},
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def caches_in(program):
    return [value.op for value in with_caches(program).values if isinstance(value.op, Cache)]


@every_shape
def test_the_output_is_right_while_a_cache_fills_and_after_it_wraps(shape):
    program = attention(**shape)
    assert len(caches_in(program)) == 2
    (found,), (wanted,) = (run(choice.start(name, program), 150) for name in ("native", "torch"))
    assert_close(found, wanted, 1e-5)


@every_shape
@pytest.mark.parametrize("hops", [2, 77])
def test_state_moves_to_and_from_another_backend(shape, hops):
    program = attention(**shape)
    ours, theirs, resumed = (choice.start(name, program) for name in ("native", "torch", "native"))
    run(ours, hops), run(theirs, hops)
    for name, wanted in theirs.read_state(0).items():
        assert_close(ours.read_state(0)[name], wanted, 1e-6)
    resumed.write_state(0, theirs.read_state(0))
    assert_close(*run(resumed, 40), *run(theirs, 40), 1e-5)


def test_each_key_is_stored_once_however_many_heads_share_it():
    layout = lay_out(cpu_schedule(attention(steps=255, width=64, repeats=3), host_target()))
    keys_and_values, counter = 2 * (2 * 256 * 64 * 4), 64
    assert layout.state_bytes == keys_and_values + counter


def test_keys_that_have_not_come_yet_are_never_read():
    program = attention(steps=255)
    executor = choice.start("native", program)
    state = executor.read_state(0)
    state["keys"][..., 40:] = state["values"][:, 40:] = np.nan
    executor.write_state(0, state)
    (found,), (wanted,) = run(executor, 20), run(choice.start("torch", program), 20)
    assert_close(found, wanted, 1e-5)


def test_slots_fill_their_caches_apart():
    program = attention()
    (wanted,) = run(choice.start("native", program), 45)
    pool = choice.start("native", program, 2)
    pool.active[0] = False
    run(pool, 30)
    pool.active[0] = True
    assert np.array_equal(run(pool, 45)[0], wanted)


def test_a_sum_without_a_mask_reads_every_key():
    x = given(1, 1, 8)
    keys = ops.history(ops.move_axis(x, 1, 2), 2, 40, "keys")
    y = ops.matmul(ops.matmul(x, keys).map("exp"), ops.history(x + 1, 1, 40, "values") + 1)
    program = Program.build([x], [y], {})
    assert len(caches_in(program)) == 2
    assert_close(*(run(choice.start(name, program), 50)[0] for name in ("native", "torch")))


@pytest.mark.parametrize("use", ["output", "slice", "weights", "other length"])
def test_a_history_whose_order_matters_stays_in_order(use):
    x = given(1, 1, 8)
    scores = ops.matmul(x, ops.history(ops.move_axis(x, 1, 2), 2, 20, "keys"))
    y = ops.matmul(scores, ops.history(x, 1, 20, "values"))
    other = {
        "output": scores,
        "slice": ops.narrow(scores, 2, 3, 5),
        "weights": ops.matmul(scores, weights(21, 3)),
        "other length": ops.matmul(scores, ops.history(ops.concat([x, -x], 1), 1, 19, "more")),
    }[use]
    program = Program.build([x], [y, other], {})
    assert not caches_in(program)
    found, wanted = (run(choice.start(name, program), 30) for name in ("native", "torch"))
    assert_close(found[1], wanted[1])


@pytest.mark.parametrize("sinks", [0, 2])
def test_a_language_model_gets_such_caches(sinks):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    with pytest.warns(hopline.HoplineWarning, match="sees only the last 48"):
        stream = assert_streams(
            lambda tokens: model(tokens).logits,
            torch.randint(50, (1, 40)),
            axis=1,
            max_context=48,
            sinks=sinks,
        )
    program = stream.runner.streaming.program
    assert [cache.repeats for cache in caches_in(program)] == [2, 2]
    assert stream.runner.executor.read_state(0).keys() == program.state.keys()
    products = [
        nest
        for nest in nests_in(cpu_schedule(program, host_target()).body)
        if nest.multiply_adds and not any(read.is_packable and read.inner for read in nest.accesses)
        if 48 + sinks in nest.extents
    ]
    assert len(products) >= 2 and all(nest.guarded_axis is not None for nest in products)
