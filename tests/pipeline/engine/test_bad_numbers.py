"""NaN and infinity from a model cost a moment of output, not the rest of the stream."""

import numpy as np
import pytest
import torch
from torch import nn

import hopline
from hopline.tools.bench.room import Room

from support.graphs import load, noise, streamed
from support.streams import Net, assert_close, every_backend

NODES = """
import numpy as np, torch, hopline

class Film(hopline.TensorNode):
    def build(self, inputs):
        start = torch.zeros(inputs["in"].shape)
        return lambda x: hopline.scan(lambda s, now: (0.1 * s + 0.5 * (0.9 - now).sqrt(),) * 2, start, x)

class Host(hopline.HostNode):
    def open(self, inputs):
        self.last, self.name_of_something = np.zeros(1, "f"), "kept"

    def process(self, x):
        with np.errstate(invalid="ignore"):
            y = x * np.sqrt(1 - x) + 0 * self.last
        self.last = y.sum(1)
        return y
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    (folder / "nodes.py").write_text(NODES)
    return folder


@pytest.fixture(scope="module")
def touchy(folder):
    return load(folder, "net: {type: torch, module: support.touchy:Touchy, args: {limit: 1}}")


def spoilt(x, at=1000):
    x = x.copy()
    x[..., at] = 2
    return x


@every_backend
@pytest.mark.parametrize("block", [16, 77, 208, 800])  # whole hops take short cuts
def test_a_model_s_nan_is_counted_and_its_state_recovers(touchy, backend, block):
    graph, x = touchy, noise(1, 3001)
    with (
        graph.open(8000, backend=backend) as stream,
        pytest.warns(hopline.HoplineWarning, match="'net' gave NaN"),
    ):
        parts = [stream.push(spoilt(x)[:, at : at + block]) for at in range(0, 3001, block)]
        y = np.concatenate([*parts, stream.flush()], 1)
    wanted = streamed(graph, x, 8000, backend=backend)
    assert 0 < stream.bad_samples <= 32 and np.isfinite(y).all()
    assert_close(y[:, :990], wanted[:, :990])
    assert_close(y[:, 1060:], wanted[:, 1060:])  # in time, and with the right ending


def test_a_recovered_stream_can_be_saved(touchy):
    graph, x = touchy, noise(1, 3001)
    with graph.open(8000) as first, graph.open(8000) as second:
        with pytest.warns(hopline.HoplineWarning):
            first.push(spoilt(x))
        second.load_state(first.save_state())
        assert np.array_equal(*(np.append(each.push(x), each.flush()) for each in (first, second)))


def test_a_pooled_neighbour_is_untouched(touchy):
    graph, x = touchy, noise(2, 1, 3008)
    with graph.open_pool(2, 8000, realtime=False) as pool, pytest.warns(hopline.HoplineWarning):
        streams, given = [pool.open(), pool.open()], np.stack([spoilt(x[0]), x[1]])
        parts = [pool.push(streams, given[..., at : at + 16]) for at in range(0, 3008, 16)]
        y = np.concatenate([*parts, [stream.flush() for stream in streams]], -1)
    assert streams[0].bad_samples and not streams[1].bad_samples
    assert_close(y[1], streamed(graph, x[1], 8000))
    assert_close(y[0, :, 1060:], streamed(graph, x[0], 8000)[:, 1060:])


def test_a_host_node_recovers(folder):
    graph, x = load(folder, "host: {type: nodes.py:Host}"), noise(1, 3000)
    with pytest.warns(hopline.HoplineWarning, match="'host' gave NaN"):
        y = streamed(graph, spoilt(x), 8000, range(0, 3000, 100))
    assert_close(np.delete(y, 1000), np.delete(streamed(graph, x, 8000), 1000))


def test_a_video_model_recovers_though_bytes_cannot_show_nan(folder):
    graph = load(
        folder, "in: {type: video_in}\nfilm: {type: nodes.py:Film}\nout: {type: video_out}"
    )
    frames = np.random.default_rng(0).integers(0, 200, (40, 8, 8, 3), np.uint8)
    wanted, frames[3] = graph.process(frames, 30), 255
    with pytest.warns(hopline.HoplineWarning, match="'film' gave NaN"):
        assert_close(graph.process(frames, 30)[24:], wanted[24:], 0.01)


def test_streamify_recovers_from_nan_in_its_input_but_keeps_a_true_infinity():
    model, x = Net(lambda gru, x: gru(x)[0], nn.GRU(2, 3, batch_first=True)), torch.randn(1, 300, 2)
    stream, given = hopline.streamify(model, x, 1), x.clone()
    given[0, 100] = torch.nan
    with pytest.warns(hopline.HoplineWarning, match="the model gave NaN"):
        y = torch.cat([stream(given), stream.flush()], 1)
    assert stream.bad_samples == 3
    assert_close(y[:, 101:], model(x[:, 101:]).detach())
    assert hopline.streamify(torch.log, torch.ones(1, 9))(torch.zeros(1, 2)).isneginf().all()


def test_huge_input_does_not_spoil_the_denoiser():
    graph, x = hopline.load("denoise"), noise(1, 48000)
    with graph.open(16000) as stream, pytest.warns(hopline.HoplineWarning):
        stream.feed.push({"input": np.full((1, 2048), 1e30, "f")}, refuse_loud=False)
        y = stream.push(x)
    assert 1e-5 < y[:, -8000:].std() < 0.1


def test_a_runaway_signal_never_reaches_the_speaker(tmp_path):
    def heard(times):
        return np.sin(600 * times) * np.where(abs(times - 2) < 0.2, 0.5, 1e-4)

    room = Room(load(tmp_path, "boost: {type: gain, db: 60}"), heard, 8000)
    room.run(2)
    assert 0.09 < abs(room.heard(1.9)[0]).max() < 0.2 and room.session.report()["muted_chunks"]
