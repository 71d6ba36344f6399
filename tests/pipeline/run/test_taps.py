"""A tap gives what its edge carried, and changes nothing else."""

import json

import numpy as np
import pytest
from PIL import Image

import hopline

from support.commands import invoke
from support.graphs import graph_file, load, noise, streamed, tone
from support.programs import decode, encode, ffmpeg
from support.streams import assert_close
from support.version1 import FOLDER

RATE, LOUDER = 8000, 10 ** (20 / 20)
INNER = """
loud: {type: gain, db: 20}
stft: {type: stft, window: 64, hop: 32}
istft: {type: istft}
"""
OUTER = "inner: {type: graph, path: inner.yaml}\nquiet: {type: gain, db: -20}"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    graph_file(folder, INNER, "inner.yaml")
    return graph_file(folder, OUTER)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_any_edge_as_an_array_on_random_chunks(path, tmp_path):
    graph, x = hopline.load(path), noise(1, 1000)
    names = ("input", "inner/loud", "inner/stft.out", "inner", "output")
    given, loud, frames, inner, out = taps = [hopline.Tap(name) for name in names]
    y = streamed(graph, x, RATE, taps=taps)
    assert_close(y, x)
    assert np.array_equal(given.array, x) and np.array_equal(out.array, y)
    assert_close(loud.array, LOUDER * x)
    assert_close(inner.array, LOUDER * x)
    # The spectrum is the one that the inverse STFT read.
    wanted = load(tmp_path, INNER.replace("istft}", "features_out}")).process(x, RATE)
    assert frames.spec.rate == RATE / 32 and frames.array.shape[-1] >= wanted.shape[-1]
    assert_close(frames.array[..., : wanted.shape[-1]], wanted)


def test_a_graph_that_would_pass_the_queues_by_is_tapped_too(tmp_path):
    tap, x = hopline.Tap("a"), noise(1, 640)
    with load(tmp_path, "a: {type: gain, db: 20}").open(RATE, taps=[tap]) as stream:
        stream.push(x)
    assert_close(tap.array, LOUDER * x)


def test_a_tap_misses_nothing_after_state_is_loaded(path):
    graph, tap, x = hopline.load(path), hopline.Tap("output"), noise(1, 1000)
    with graph.open(RATE) as first, graph.open(RATE, taps=[tap]) as second:
        first.push(x[:, :500])
        second.load_state(first.save_state())
        parts = [second.push(part) for part in np.split(x[:, 500:], 10, -1)]
        y = np.concatenate([*parts, second.flush()], -1)
    assert np.array_equal(tap.array[:, : y.shape[-1]], y)


def test_a_tap_is_not_cut_off_by_state_of_an_earlier_release():
    stream = hopline.load("denoise").open(48000, taps=[hopline.Tap("input")])
    with stream, pytest.raises(hopline.HoplineError, match="without taps"):
        stream.load_state((FOLDER / "state/denoise-48k.npz").read_bytes())


def test_a_result_that_only_a_tap_reads(tmp_path):
    (tmp_path / "two.py").write_text(
        "import torch\nclass Two(torch.nn.Module):\n"
        "    def forward(self, x): return {'clean': x / 2, 'mask': x.sigmoid()}\n"
    )
    nodes = "net: {type: torch, module: 'two.py:Two'}\nout: {type: audio_out, from: net.clean}"
    graph, tap, x = load(tmp_path, nodes), hopline.Tap("net.mask"), noise(1, 100)
    assert_close(graph.process(x, RATE, taps=[tap]), x / 2)
    assert_close(tap.array, 1 / (1 + np.exp(-x)))
    with pytest.raises(hopline.HoplineError, match="'mask'"):
        graph.process(x, RATE, taps=[hopline.Tap("net.maks")])


def test_the_command_writes_audio_arrays_and_pictures(path):
    encode("in.wav", x := tone(1000, RATE, 0.5), RATE, "-c:a", "pcm_f32le")
    taps = ("inner/loud=loud.wav", "inner/stft=frames.npy", "inner/stft=stft.png", "input=in.png")
    invoke("run", path, "-i", "in.wav", "-o", "out.wav", *(f"--tap={tap}" for tap in taps))
    assert_close(decode("out.wav")[0], x)
    assert_close(decode("loud.wav")[0], LOUDER * x)  # far over full scale, and not clipped
    frames = np.load("frames.npy")
    assert frames.dtype == np.complex64 and abs(frames[0, :, 50]).argmax() == 8
    for name, columns in (("stft.png", frames.shape[-1]), ("in.png", len(x) // 256)):
        brightness = np.asarray(Image.open(name)).sum(-1)
        assert brightness.shape[1] == columns
        height = 1 - brightness[:, columns // 2].argmax() / len(brightness)
        assert height == pytest.approx(1000 / (RATE / 2), abs=0.03)


def test_a_long_signal_makes_a_picture_of_bounded_width(tmp_path):
    x = np.concatenate([np.zeros(256 * 7000, "f"), noise(256 * 3000)])
    hopline.load("copy").process(x, RATE, taps=[hopline.Tap("input", "long.png")])
    is_bright = np.asarray(Image.open("long.png")).mean((0, 2)) > 50
    assert len(is_bright) == 2500 and is_bright.argmax() == 1750 and is_bright[1750:].all()


def test_video_and_events_are_tapped(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc=s=32x24:r=10:d=0.5", "-pix_fmt", "yuv420p", "in.y4m")
    taps = ("--tap", "input=frames.npy", "--tap", "output=seen.mkv")
    invoke("run", "copy", "-i", "in.y4m", "-o", "out.y4m", *taps)
    assert np.load("frames.npy").shape == (3, 24, 32, 5)
    assert len(ffmpeg("-i", "seen.mkv", "-f", "rawvideo", "-pix_fmt", "gray", "-")) == 5 * 24 * 32
    (tmp_path / "mark.py").write_text(MARK)
    graph = load(tmp_path, "mark: {type: 'mark.py:Mark'}\nsaid: {type: events_out}")
    graph.process(noise(80), RATE, taps=[hopline.Tap("mark", "said.jsonl")])
    assert json.loads((tmp_path / "said.jsonl").read_text())["text"] == "hello"


MARK = """
import numpy as np
import hopline

class Mark(hopline.HostNode):
    '''An event for each chunk.'''

    def output_specs(self, inputs):
        return hopline.Spec.events(inputs["in"].rate)

    def process(self, x):
        steps = np.full((1, x.shape[-1]), None)
        steps[0, 0] = [hopline.Event("final", 0, 0, "hello")]
        return steps
"""
REFUSED = {
    "inptu=a.wav": "Did you mean 'input'",
    "input.left=a.wav": "no node or port 'input.left'",
    "a.wav": "Write it as stft=spectrum.png",
    "input=a.srt": "gives audio, which a.srt cannot hold",
    "input=speaker": "Name a .wav, .npy or .png file",
    "input=in.wav": "is an input too",
    "input=out.wav": "is given for two outputs",
    "input=old.npy": "already exists",
}


@pytest.mark.parametrize("tap", REFUSED)
def test_a_bad_tap_is_refused_and_nothing_is_written(tap, tmp_path):
    encode("in.wav", noise(800), RATE)
    (tmp_path / "old.npy").write_text("the only copy")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(hopline.HoplineError, match=REFUSED[tap]):
        invoke("run", "copy", "-i", "in.wav", "-o", "out.wav", "--tap=output=new.npy", "--tap", tap)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_python_replaces_no_file_unasked(tmp_path):
    graph, x = hopline.load("copy"), noise(1, 80)
    (tmp_path / "old.npy").write_text("the only copy")
    with pytest.raises(hopline.HoplineError, match="force=True"):
        graph.open(RATE, taps=[hopline.Tap("input", "new.npy"), hopline.Tap("input", "old.npy")])
    assert [file.name for file in tmp_path.iterdir()] == ["old.npy"]
    graph.process(x, RATE, taps=[hopline.Tap("input", "old.npy", force=True)])
    assert np.array_equal(np.load("old.npy"), x)
    with pytest.raises(hopline.HoplineError, match=r"hopline\.Tap\("):
        graph.process(x, RATE, taps={"input": "a.npy"})
    twice = [hopline.Tap(name, "old.npy", force=True) for name in ("input", "output")]
    with pytest.raises(hopline.HoplineError, match="given for two taps"):
        graph.process(x, RATE, taps=twice)
