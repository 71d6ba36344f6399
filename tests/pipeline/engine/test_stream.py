import time
from pathlib import Path

import numpy as np
import pytest

import hopline

from support.graphs import load, noise, streamed, tone
from support.streams import assert_close, every_backend

NODES_FILE = """
import numpy as np
import hopline

class Echo(hopline.HostNode):
    log: str
    fail_at: int = -1

    def hop_steps(self, inputs):
        return 10

    def open(self, inputs):
        self.seen = 0

    def process(self, chunk):
        self.seen += chunk.shape[-1]
        if 0 <= self.fail_at <= self.seen:
            raise ValueError("no good")
        return chunk

    def close(self):
        with open(self.log, "a") as file:
            file.write("closed ")
"""


@pytest.mark.parametrize("rate", [16000, 44100])
def test_constant_mode_returns_as_much_as_it_is_given(rate):
    graph, x = hopline.load("denoise"), noise(1, 9000)
    with graph.open(rate, constant=True) as stream:
        blocks = np.split(x, [1, 2, 300, 300, 2000, 2441, 7000], 1)
        parts = [stream.push(block) for block in blocks]
        assert [part.shape for part in parts] == [block.shape for block in blocks]
        y = np.concatenate([*parts, stream.flush()], 1)
    assert stream.delay == np.ceil(graph.plan(rate)["latency_ms"]["algorithmic"] * rate / 1000)
    assert not y[:, : stream.delay].any()
    assert_close(y[:, stream.delay :], graph.process(x, rate))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (noise(100, 2), r"look like \(n, channels\).\nPass samples.T"),
        (noise(3, 100), r"Pass \(2, n\)"),
        (noise(2, 100) * 32768, "divide them by 32768"),
        (np.zeros((2, 9), np.uint8), "Pass floats"),
    ],
)
def test_samples_that_would_be_misread_are_refused_and_nothing_is_lost(samples, message):
    with hopline.load("copy").open(8000, 2) as stream:
        with pytest.raises(hopline.HoplineError, match=message):
            stream.push(samples)
        assert np.array_equal(stream.push(np.array([[16384], [-32768]], np.int16)), [[0.5], [-1]])


def test_nan_in_the_input_is_counted_and_does_not_spread():
    x = noise(4000)
    x[1000], zeroed = 0, x
    spoiled = np.where(np.arange(4000) == 1000, np.float32("nan"), x)
    with (
        hopline.load("denoise").open(16000) as stream,
        pytest.warns(hopline.HoplineWarning, match="NaN"),
    ):
        y = np.append(stream.push(spoiled), stream.flush())
    assert stream.bad_samples == 1
    assert_close(y, hopline.load("denoise").process(zeroed, 16000))


def test_a_pause_in_delivery_resets_nothing():
    graph, x = hopline.load("denoise"), noise(4000)
    with graph.open(16000) as stream:
        first = stream.push(x[:2000])
        time.sleep(0.3)
        y = np.concatenate([first, stream.push(x[2000:]), stream.flush()])
        with pytest.raises(hopline.HoplineError, match="flushed"):
            stream.push(x)
    assert np.array_equal(y, streamed(graph, x, 16000))


def test_a_live_parameter_is_ramped_and_checked(tmp_path):
    with load(tmp_path, "level: {type: gain}").open(8000) as stream:
        ones = np.ones(100, "f")
        stream.push(ones)
        stream.set("level.db", -20)
        y = np.concatenate([stream.push(ones[:n]) for n in (1, 99, 100, 100, 100, 100)])
        assert_close(20 * np.log10(y), np.maximum(-np.arange(1, 501) / 20, -20))
        with pytest.raises(hopline.HoplineError, match="less than or equal to 60"):
            stream.set("level.db", 99)
        with pytest.raises(hopline.HoplineError, match=r"Did you mean 'level\.db'"):
            stream.set("level.dB", 0)


def test_a_host_node_is_closed_once_even_after_it_fails(tmp_path):
    (tmp_path / "echo.py").write_text(NODES_FILE)
    graph = load(tmp_path, f"e: {{type: 'echo.py:Echo', log: '{tmp_path / 'log'}', fail_at: 50}}")
    with (
        pytest.raises(hopline.RunError, match=":4: node 'e' failed: ValueError: no good"),
        graph.open(8000) as stream,
    ):
        assert len(stream.push(noise(25))) == 20
        stream.push(noise(25))
    stream.close()
    assert (tmp_path / "log").read_text() == "closed "


@every_backend
def test_saved_state_goes_on_bit_for_bit(backend):
    graph, x = hopline.load("denoise"), noise(6000)
    with graph.open(44100, backend=backend) as first, graph.open(44100, backend=backend) as second:
        first.push(x[:2900])
        first.set("strength", 0.5)
        first.push(x[2900:3001])
        second.push(x[:777])
        second.load_state(first.save_state())
        rests = [np.append(each.push(x[3001:]), each.flush()) for each in (first, second)]
    assert np.array_equal(*rests)


def test_saved_state_moves_between_backends_but_not_between_graphs():
    graph, x = hopline.load("denoise"), noise(4000)
    with graph.open(16000) as first, graph.open(16000, backend="onnx") as second:
        first.push(x[:2000])
        second.load_state(state := first.save_state())
        assert_close(second.push(x[2000:]), first.push(x[2000:]))
        with pytest.raises(hopline.HoplineError, match="damaged"):
            second.load_state(state[:-30])
    with graph.open(44100) as other, pytest.raises(hopline.HoplineError, match="another graph"):
        other.load_state(state)


def test_a_state_saved_in_format_1_still_loads(tmp_path):
    """The file was saved after the first 1,000 samples. It must never be made again."""
    nodes = "r: {type: resample, rate: 16000}\ns: {type: stft, window: 64, hop: 32}\ng: {type: gain, db: -6}\ni: {type: istft}\nd: {type: delay, steps: 99}"
    graph, x = load(tmp_path, nodes), tone(440, 44100, 0.05)
    with graph.open(44100) as old, graph.open(44100) as new:
        old.load_state(Path(__file__).with_name("state-1.npz").read_bytes())
        new.push(x[:1000])
        assert_close(old.push(x[1000:]), new.push(x[1000:]))


@pytest.mark.long
def test_a_day_at_48_khz_keeps_its_place(tmp_path):
    """Its position passes 2**32."""
    x = noise(48000)
    with load(tmp_path, "late: {type: delay, steps: 7}", "hop: 1s\n").open(48000) as stream:
        assert sum(len(stream.push(x)) for _ in range(25 * 3600)) == 25 * 3600 * 48000
        assert np.array_equal(np.append(stream.push(x[:99]), stream.flush()), np.roll(x, 7)[:99])
