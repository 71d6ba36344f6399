"""Neither threads nor a pool's neighbours change one bit of a stream's output or state."""

import dataclasses
import functools
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hopline.backends import choice
from hopline.backends.cpu import machine, team, team_code
from hopline.backends.cpu.executor import CpuExecutor
from hopline.codegen.target import Target
from hopline.errors import HoplineWarning
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, reshape

from support.graphs import noise
from support.small_programs import PROGRAMS, given, run, weights
from support.streams import assert_close


def layers():
    """Products of one row that read an input, a ring and a loop's state, and write an output."""
    x, kept = given(1, 90, 1), ops.placeholder("state", "kept", (1, 300), FLOAT)
    y = ops.conv(x, weights(133, 90, 1), (1,), (1,), 1)
    y = ops.conv(ops.history(y, 2, 4, "ring"), weights(900, 133, 3), (1,), (2,), 1).map("tanh")
    matrix = weights(300, 300)

    def turn(carried, frames):
        new = (ops.matmul(carried[0], matrix) + frames[0]).map("tanh")
        return [new], [new]

    (last,), (y,) = ops.scan(turn, [kept], [reshape(y, (3, 1, 300))])
    looked_up = ops.take(weights(5, 2100), (ops.reduce("sum", x, [1]) * 3).map("int64"))
    wide = ops.matmul(reshape(y, (1, 900)), weights(900, 2100)) + reshape(looked_up, (1, 2100))
    return Program.build([x], [wide, ops.matmul(y, weights(300, 40))], {kept: last})


def pictures():
    """Many rows, cut along several axes with short last parts; a dot product; and denormals."""
    x = given(1, 7, 37, 301)
    y = ops.conv(x, weights(29, 7, 3, 3), (1, 1), (1, 1), 1).map("tanh")
    mixed = ops.matmul(reshape(y, (29 * 35, 299)), weights(299, 130))
    return Program.build([x], [mixed, ops.reduce("sum", y * y, [3]), y * 1e-38], {})


@functools.cache
def built(build):
    return build()


def on_threads(program, threads, slots=1, **options):
    executor = CpuExecutor(program, slots, **options)
    executor.threads = threads
    return executor


def assert_same_bits(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert a.tobytes() == b.tobytes()


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "hopline-helper"}


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=120)


@pytest.mark.parametrize("build", [layers, pictures])
def test_any_number_of_threads_gives_the_same_bits(build):
    program = built(build)
    alone = run(on_threads(program, 1))
    for found, wanted in zip(alone[:2], run(choice.start("torch", program)), strict=False):
        assert_close(found, wanted)
    for threads in (2, 3, 7):
        executor = on_threads(program, threads)
        assert executor.useful_threads > 2
        assert_same_bits(run(executor), alone)


def assert_pool_equals_lone_streams(program, slots, threads, **options):
    """Slots pause at random, so their rings drift apart. Every third one is fed NaN."""
    rng, pool = np.random.default_rng(0), on_threads(program, threads, slots, **options)
    lone = {slot: on_threads(program, 1, **options) for slot in range(slots) if slot % 3 != 1}
    for hop, count in enumerate([slots, *range(min(slots, 9)), slots - 1, slots]):
        pool.inputs["x"][:] = noise(*pool.inputs["x"].shape, seed=hop)
        pool.inputs["x"][1::3] = np.nan
        pool.active[:] = rng.permutation(slots) < count
        before = [y.copy() for y in pool.outputs]
        pool.step()
        for slot, executor in lone.items():
            wanted = [y[slot] for y in before]
            if pool.active[slot]:
                executor.inputs["x"][0] = pool.inputs["x"][slot]
                executor.step()
                wanted = [y[0] for y in executor.outputs]
            assert_same_bits([y[slot] for y in pool.outputs], wanted)
            state = executor.read_state(0)
            assert_same_bits([pool.read_state(slot)[name] for name in state], state.values())
    return pool


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("build", [*PROGRAMS, layers], ids=lambda build: build.__name__)
def test_a_pooled_stream_has_the_bits_of_a_lone_one(build, threads):
    assert_pool_equals_lone_streams(built(build), 53 if build is layers else 14, threads)


def test_so_has_one_whose_products_have_rows_of_their_own():
    assert_pool_equals_lone_streams(built(pictures), 4, 2)


@pytest.mark.parametrize(
    ("precision", "lanes", "registers"), [("fp16", 4, 32), ("int8", 8, 16), ("fp32", 16, 32)]
)
def test_so_has_one_with_other_weights_and_tiles(precision, lanes, registers):
    target = dataclasses.replace(machine.host_target(), lanes=lanes, registers=registers)
    pool = assert_pool_equals_lone_streams(built(layers), 15, 1, target=target, precision=precision)
    assert max(pool.batch_sizes) > 2, "no product took the slots as its rows"


def test_threads_step_their_own_streams_at_once_and_their_helpers_end_with_them():
    program, earlier, started = built(layers), helpers(), set()
    wanted, together = run(on_threads(program, 1)), threading.Barrier(3)

    def step_streams(_):
        together.wait(60)
        for _ in range(10):
            assert_same_bits(run(on_threads(program, 3)), wanted)
        started.update(helpers() - earlier)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step_streams, range(3)))
    assert len(started) == 6
    for helper in started:
        helper.join(60)
        assert not helper.is_alive()


def test_a_stream_goes_on_after_the_thread_that_stepped_it_has_ended():
    shared, lone = on_threads(built(layers), 3), on_threads(built(layers), 1)
    for _ in range(3):
        assert_same_bits(on_new_thread(lambda: run(shared)), run(lone))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a thread's clock")
def test_helpers_work_and_then_sleep():
    def check():
        earlier, executor = helpers(), on_threads(built(pictures), 2)
        executor.step()
        (helper,) = helpers() - earlier
        used = functools.partial(time.clock_gettime, time.pthread_getcpuclockid(helper.ident))
        until = time.monotonic() + 60
        while used() < 0.02:
            assert time.monotonic() < until
            executor.step()
        before = used()
        time.sleep(0.2)
        assert used() - before < 0.005

    on_new_thread(check)


def test_a_leader_whose_helpers_have_cost_time_works_alone_and_then_tries_again():
    def check():
        executor, lone = on_threads(built(layers), 2), on_threads(built(layers), 1)
        team.team_address(2)
        lines = team._teams.by_priority[False]._seats._lines.view(np.int64)
        job, credit = lines[1], lines[team_code.CREDIT_LINE]
        credit[0] = debt = -(2**60)
        assert_same_bits(run(executor), run(lone))
        assert debt < credit[0] < 0 and not job.any()
        credit[0] = -1
        assert_same_bits(run(executor), run(lone))
        assert job.any()

    on_new_thread(check)


def test_nobody_waits_for_a_helper_that_never_runs(monkeypatch):
    def step():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", lambda _: None)
            return run(on_threads(built(layers), 4))

    assert_same_bits(on_new_thread(step), run(on_threads(built(layers), 1)))


def test_it_says_so_and_goes_on_where_the_system_has_no_more_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def step():
        with monkeypatch.context() as patch, pytest.warns(HoplineWarning, match="fewer than 3"):
            patch.setattr(threading.Thread, "start", refuse)
            return run(on_threads(built(layers), 3))

    assert_same_bits(on_new_thread(step), run(on_threads(built(layers), 1)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_helpers_and_python_exits_in_mid_hop():
    script = """
        import os, threading
        import numpy as np
        from hopline.backends.cpu.executor import CpuExecutor
        from hopline.program import ops
        from hopline.program.program import Program
        from hopline.program.value import FLOAT, constant

        x = ops.placeholder("input", "x", (64, 400), FLOAT)
        matrix = constant(np.random.default_rng(0).random((400, 400), np.float32))
        executor = CpuExecutor(Program.build([x], [ops.matmul(x, matrix)], {}), 1)
        executor.threads, executor.inputs["x"][:] = 2, 1
        executor.step()
        wanted = 2 * executor.outputs[0]
        if not os.fork():
            executor.inputs["x"][:] = 2
            executor.step()
            os._exit(not (executor.outputs[0] == wanted).all() or threading.active_count() != 2)
        assert os.wait()[1] == 0
        has_stepped = threading.Event()

        def step_for_ever(executor):
            while True:
                executor.step()
                has_stepped.set()

        threading.Thread(target=step_for_ever, args=(executor,), daemon=True).start()
        has_stepped.wait()
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_team_s_code_compiles_for_arm():
    target = Target.for_cpu("aarch64-unknown-linux-gnu", "+neon")
    assert machine.object_code(team_code.team_text(target), target)[18] == 183  # ELF's AArch64
