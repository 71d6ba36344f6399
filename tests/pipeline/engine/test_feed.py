"""The interface that runners are written against."""

import time

import numpy as np
import pytest

import hopline

from support.graphs import load, noise
from support.streams import assert_close

STEREO = {"input": hopline.Spec.audio(8000, 2)}


@pytest.fixture
def graph(tmp_path):
    return load(tmp_path, "a: {type: gain}\nb: {type: stft, window: 32, hop: 16}\nc: {type: istft}")


def test_feeds_that_step_together_each_give_what_process_gives(graph):
    engine, signals = hopline.Engine(graph.plan_for(STEREO), slots=2), noise(2, 2, 500)
    with hopline.Feed(engine) as first, hopline.Feed(engine) as second:
        parts = {first: [], second: []}
        for start in range(0, 500, 50):
            for feed, x in zip(parts, signals, strict=True):
                feed.put({"input": x[:, start : start + 50]})
            engine.run()
            for feed in parts:
                parts[feed].append(feed.take()["output"])
        with pytest.raises(hopline.PoolFull):
            hopline.Feed(engine)
        for feed, x in zip(parts, signals, strict=True):
            whole = np.concatenate([*parts[feed], feed.flush()["output"]], -1)
            assert_close(whole, graph.process(x, 8000))
            assert feed.received["input"] == feed.released["output"] == 500


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ({"input": noise(1, 16)}, r"float32 of shape \(1, 16\).\nPass float32 of \(2, steps\)"),
        ({"input": noise(16)}, r"shape \(16,\)"),
        ({"input": np.ones((2, 16), np.int16)}, "is int16"),
        ({"input": [[0.0] * 16] * 2}, "is a list"),
        ({"input": noise(2, 16) * 32768}, "divide them by 32768"),
        ({"input": noise(2, 16), "inptu": noise(2, 16)}, "Did you mean 'input'"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_and_nothing_is_taken(chunks, message, graph):
    with hopline.Feed(hopline.Engine(graph.plan_for(STEREO))) as feed:
        feed.push({"input": noise(2, 64)})
        with pytest.raises(hopline.HoplineError, match=message):
            feed.push(chunks)
        assert feed.received == {"input": 64}


def test_specs_must_name_the_inputs(graph):
    with pytest.raises(hopline.HoplineError, match=r"Give them for \['input'\]"):
        graph.plan_for({"microphone": STEREO["input"]})


class SlowRunningSum(hopline.HostNode):
    slow = True

    def open(self, inputs):
        self.total = 0.0

    def process(self, chunk):
        time.sleep(0.02)
        sums = self.total + chunk.cumsum(-1)
        self.total = float(sums[0, -1])
        return sums


def test_state_that_is_saved_live_holds_the_chunks_that_slow_nodes_were_working_on():
    build, x = hopline.GraphBuilder(), noise(1, 300) / 10
    first = build.add(SlowRunningSum, build.add("audio_in"))
    build.add("audio_out", build.add(SlowRunningSum, first))
    plan = build.build().plan_at(8000, 1, "auto")
    saver, loader = (hopline.Stream(hopline.Feed(hopline.Engine(plan, live=True))) for _ in "ab")
    with saver, loader:
        parts = [saver.push(x[:, :100]), saver.push(x[:, 100:200])]
        loader.push(noise(1, 50))  # still on the worker when the state replaces it
        loader.load_state(saver.save_state())
        parts += [loader.push(x[:, 200:]), loader.flush()]
    assert_close(np.concatenate(parts, -1), x.cumsum(-1).cumsum(-1))
