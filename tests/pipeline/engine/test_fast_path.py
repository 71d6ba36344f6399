"""The fast path gives what the queues give."""

import warnings

import numpy as np
import pytest

import hopline
from hopline.threads import this_thread

from support.graphs import load, noise, streamed
from support.streams import assert_close

GRAPHS = {
    "stateless": "a: {type: gain, db: -3}",
    "delayed": "a: {type: gain}\nb: {type: stft, window: 32, hop: 16}\nc: {type: istft}",
    "fewer channels": "a: {type: gain}\nb: {type: delay, steps: 5}\nc: {type: downmix}",
}


def runner_of(stream):
    return stream.feed.engine.regions[0].runner


def through_queues_alone(graph, channels, backend="native"):
    engine = hopline.Engine(graph.plan_at(8000, channels, backend))
    engine.regions[0].runner.fast_path.takes_chunks = False
    return hopline.Stream(hopline.Feed(engine))


@pytest.mark.parametrize("nodes", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize(("channels", "backend"), [(1, "native"), (3, "native"), (3, "onnx")])
def test_it_gives_what_the_queues_give(nodes, channels, backend, tmp_path):
    graph, rng = load(tmp_path, nodes), np.random.default_rng(0)
    with (
        graph.open_pool(2, 8000, channels, backend=backend, realtime=False) as pool,
        through_queues_alone(graph, channels, backend) as slow,
    ):
        idle, quick = pool.open(), pool.open()
        lengths = [*np.repeat([16, 48, 5, 3, 16, 0, 400, 16], 60), 70_000]
        for turn, length in enumerate(lengths):
            x = noise(channels, length, seed=turn)
            x = x[0] if channels == 1 and turn % 100 < 50 else np.asfortranarray(x)
            if rng.random() < 0.02:
                for stream in (quick, slow):
                    stream.set("a.db", -turn / 100)
            if turn == 470:
                x[..., 3] = np.nan
                quick.load_state(quick.save_state())
            with warnings.catch_warnings(action="ignore"):
                np.testing.assert_allclose(quick.push(x), slow.push(x), atol=1e-6, strict=True)
        assert (quick.feed.received, quick.feed.released) == (
            slow.feed.received,
            slow.feed.released,
        )
        np.testing.assert_allclose(quick.flush(), slow.flush(), atol=1e-6, strict=True)
        assert quick.bad_samples == slow.bad_samples == channels
        assert runner_of(quick).fast_path.hops > runner_of(quick).hops / 2
        assert not runner_of(slow).fast_path.hops
        x = noise(channels, 64)
        assert_close(np.append(idle.push(x), idle.flush(), -1), streamed(graph, x, 8000))
    with pytest.raises(hopline.HoplineError, match="closed"):
        quick.push(x)


def test_a_real_time_thread_gets_the_same_output(tmp_path, monkeypatch):
    graph, x = load(tmp_path, GRAPHS["delayed"]), noise(320)
    wanted = graph.process(x, 8000)
    monkeypatch.setattr(this_thread, "is_real_time", True)
    assert_close(streamed(graph, x, 8000, range(0, 320, 16)), wanted)


def test_output_that_was_not_taken_comes_before_the_next_chunk_s(tmp_path):
    x = noise(1, 48)
    with load(tmp_path, GRAPHS["stateless"]).open(8000) as stream:
        first = stream.push(x[:, :16])
        stream.queue(x[:, 16:32])
        stream.feed.engine.run()
        assert_close(np.append(first, stream.push(x[:, 32:]), -1), x * 10 ** (-3 / 20))


def test_a_region_between_resamplers_takes_it_too(tmp_path):
    nodes = f"down: {{type: resample, rate: 8000}}\n{GRAPHS['delayed']}\nup: {{type: resample, like: input}}"
    with load(tmp_path, nodes).open(44100) as stream:
        for chunk in noise(50, 441):
            stream.push(chunk)
        assert runner_of(stream).fast_path.hops > 0.8 * runner_of(stream).hops
