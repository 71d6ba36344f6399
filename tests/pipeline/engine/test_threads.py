"""How many threads each kind of run takes. The tests pretend to have four cores."""

import json
import subprocess
import sys
import textwrap
from concurrent.futures import Future
from unittest import mock

import loky
import numpy as np
import pytest
import torch
from scipy.io import wavfile

import hopline
from hopline.backends.cpu.executor import CpuExecutor
from hopline.engine import cost, keeping_up
from hopline.engine.timed_feed import Profile
from hopline.live.budget import calibrate
from hopline.run.folders import local
from hopline.run.recipe import Recipe
from hopline.runtime import replay

from support.commands import invoke
from support.graphs import graph_file, noise, streamed

RATE = 8000
MODEL = """
import torch

class Wide(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        conv, back = torch.nn.Conv1d, torch.nn.ConvTranspose1d
        super().__init__(
            conv(1, 1024, 80, 80), torch.nn.Tanh(), conv(1024, 2048, 1), back(2048, 1, 80, 80)
        )
"""


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "wide.py").write_text(MODEL)
    nodes = "net: {type: torch, module: 'wide.py:Wide'}\nlevel: {type: gain, db: -3}"
    return hopline.load(graph_file(folder, nodes))


@pytest.fixture
def counts(monkeypatch):
    """The threads that native executors have been given, the latest last."""
    given, use = [], CpuExecutor._use_threads
    monkeypatch.setattr(CpuExecutor, "_use_threads", lambda *x: (given.append(x[1]), use(*x)))
    return given


def test_files_take_the_allowed_cores_and_give_the_same_bits(wide, counts, monkeypatch):
    x = noise(RATE // 2)
    alone = wide.process(x, RATE, threads=1)
    assert max(counts) == 1
    for threads, variable, wanted in [(None, "", 4), (None, "2", 2), (3, "1", 3), (999, "x", 4)]:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        assert np.array_equal(wide.process(x, RATE, threads=threads), alone)
        assert counts[-1] == wanted


def test_a_thread_that_outlives_the_main_one_can_still_ask_for_the_cores():
    script = """
        import threading
        from hopline.threads import allowed_cores, checked_threads

        def ask():
            threading.main_thread().join()
            print(allowed_cores() >= 1, checked_threads(1))

        threading.Thread(target=ask).start()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("True 1\n", "")


def test_streams_give_the_same_bits(wide, counts):
    x = noise(2000)
    assert np.array_equal(streamed(wide, x, RATE, threads=1), streamed(wide, x, RATE, threads=3))
    assert counts[-1] == 3
    model, frames = torch.nn.Conv1d(600, 900, 3), torch.randn(1, 600, 12)
    one, two = (hopline.streamify(model, frames, threads=count) for count in (None, 2))
    assert (one.runner.executor.threads, counts[-1]) == (1, 2)
    assert torch.equal(one(frames), two(frames))


@pytest.mark.parametrize(
    ("milliseconds", "given", "wanted"), [(2, None, 1), (10, None, 2), (99, None, 4), (10, 1, 1)]
)
def test_live_runs_take_only_the_threads_that_they_need(
    wide, milliseconds, given, wanted, monkeypatch
):
    """A hop lasts 10 ms, and takes so many on one thread."""

    def seconds(stepper):
        return milliseconds / 1000 / stepper.threads

    monkeypatch.setattr(keeping_up, "bare_seconds", seconds)
    monkeypatch.setattr(cost, "measure", lambda x, *_, **__: cost.Cost(*[seconds(x)] * 2, "net"))
    monkeypatch.setattr(cost, "batch_seconds", lambda x, *_, **__: [seconds(x)] * 12)
    with wide.open(RATE, threads=given) as stream:
        assert stream.feed.engine.threads == wanted
    assert wide.plan(RATE, measure=True, threads=given)["threads"] == wanted
    live = hopline.Engine(wide.plan_at(RATE, 1, "auto"), live=True, threads=given)
    with wide.open_pool(3, RATE, threads=given) as pool:
        if given or milliseconds > 10:
            assert pool.capacity == 0
            with pytest.raises(hopline.HoplineError, match="a hop takes"):
                calibrate(live)
        else:
            assert (pool.capacity, pool.open().feed.engine.threads) == (3, wanted)
            calibrate(live)
    assert live.threads == wanted


def test_a_light_graph_stays_on_one_thread(tmp_path, counts):
    hopline.load(graph_file(tmp_path, "a: {type: gain, db: -6}")).process(
        noise(99), RATE, threads=4
    )
    assert max(counts) == 1


def test_state_moves_between_a_pool_on_threads_and_a_lone_stream(wide):
    hops = noise(6, 20, 1, 80)
    with wide.open_pool(20, RATE, realtime=False) as pool, wide.open(RATE, threads=1) as lone:
        streams = [pool.open() for _ in range(20)]
        assert streams[0].feed.engine.threads == 4
        for index, batch in enumerate(hops):
            if index == 2:
                lone.load_state(streams[7].save_state())
            made = pool.push(streams, batch)
            assert index < 2 or np.array_equal(made[7], lone.push(batch[7]))


def test_a_pool_whose_batches_are_wrong_is_refused(wide, monkeypatch):
    together = replay._streamed_together

    def mixed_up(runner, signals):
        found = together(runner, signals)
        return dict(zip(found, np.roll([*found.values()], 1, 0), strict=True))

    monkeypatch.setattr(replay, "_streamed_together", mixed_up)
    with pytest.raises(hopline.HoplineError, match="in a batch differs"):
        wide.open_pool(5, RATE, realtime=False)


def test_the_nodes_times_add_up_to_no_more_than_the_clock_s(wide):
    engine = hopline.Engine(wide.plan_at(RATE, 1, "auto"), threads=3)
    with Profile().feed(engine) as feed:
        feed.push({"input": noise(1, 800)})
        push = feed.latest
    assert sum(push.nodes.values()) == pytest.approx(push.seconds, rel=0.01)
    assert push.nodes["net"] > push.nodes.get("level", 0)


@pytest.mark.long
def test_other_solver_steps_keep_the_threads():
    with hopline.load("denoise", steps=1).open(16000, threads=2) as stream:
        stream.set("flow.steps", 0)
        assert [executor.threads for executor in stream.feed.engine.executors] == [2, 2]


def test_the_command_takes_threads_and_reports_them(wide, tmp_path):
    wavfile.write(tmp_path / "in.wav", RATE, noise(RATE // 4))
    for name, option, wanted in [("a", (), 4), ("b", ("--threads", 2), 2)]:
        files = ("-i", tmp_path / "in.wav", "-o", tmp_path / f"{name}.wav")
        invoke("run", wide.definition.path, *files, "--report", tmp_path / name, *option)
        assert json.loads((tmp_path / name).read_text())["threads"] == wanted
    assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes()


@pytest.mark.parametrize(
    ("files", "threads", "processes", "each"), [(9, None, 4, 1), (2, None, 2, 2), (9, 2, 2, 2)]
)
def test_a_folder_s_processes_share_the_cores(files, threads, processes, each, monkeypatch):
    environments = []

    def start_process(environment):
        environments.append(environment)
        return mock.Mock(submit=lambda *_: finished())

    def finished():
        job = Future()
        job.set_result(None)
        return job

    monkeypatch.setattr(local, "WorkerProcess", start_process)
    order = mock.Mock(recipe=Recipe("copy", {}, threads=threads))
    assert len(list(local.run_here(order, [mock.Mock()] * files, None))) == files
    assert environments == [{"OMP_NUM_THREADS": str(each)}] * processes


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_threads_is_refused(wide, threads):
    with pytest.raises(hopline.HoplineError, match="threads cannot be"):
        wide.open(RATE, threads=threads)
    with pytest.raises(hopline.HoplineError, match="threads cannot be"):
        hopline.streamify(torch.tanh, torch.zeros(1, 9), threads=threads)


def test_a_backend_that_takes_one_thread_says_so():
    with pytest.warns(hopline.HoplineWarning, match="torch backend runs on one thread"):
        hopline.streamify(torch.tanh, torch.zeros(1, 9), backend="torch", threads=2)
