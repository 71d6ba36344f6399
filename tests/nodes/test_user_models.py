"""The torch, windowed and onnx nodes."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import parser
from safetensors.torch import save_file

import hopline
from hopline.graph.registry import load_object
from hopline.nodes.media.reader import read_mono
from hopline.testing import CheckFailed, check
from hopline.tools.commands.demo import CLIP

from support.graphs import graph_file, load, noise, streamed
from support.programs import hopline_command
from support.streams import assert_close, every_backend

NETS = """
import numpy as np
import torch
from torch import nn
import hopline

class Net(nn.Module):
    def __init__(self, channels=1, width=4):
        super().__init__()
        self.a, self.b = nn.Conv1d(channels, width, 9, 4, 4), nn.ConvTranspose1d(width, channels, 4, 4)
    def forward(self, x):
        return {"extra": x, "wave": x + self.b(self.a(x).tanh())[..., : x.shape[-1]]}

class Masker(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(33, 33, batch_first=True)
    def forward(self, z):
        return z * self.rnn(z.abs())[0].sigmoid()

class Whole(nn.Module):
    def forward(self, x):
        return x - x.mean(-1, keepdim=True)

class Stateless(hopline.HostNode):
    def process(self, chunk):
        return chunk - chunk[:, :1]

class Late(hopline.HostNode):
    def open(self, inputs):
        self.held = np.zeros((1, 0), "f")
    def process(self, chunk):
        both = np.concatenate([self.held, chunk], 1)
        self.held = both[:, -99:]
        return both[:, :-99]
    def flush(self):
        return self.held
"""
NODE = "n: {type: torch, module: 'nets.py:Net', output: wave, weights: best.pt, rate: 16000%s}"


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return lambda name, **args: load_object(f"nets.py:{name}", tmp_path)(**args)


@every_backend
def test_a_mono_model_runs_once_for_each_channel(backend, nets, tmp_path):
    model, x = nets("Net"), noise(2, 3001)
    torch.save(model.state_dict(), tmp_path / "best.pt")
    y = streamed(load(tmp_path, NODE % ""), x, 16000, backend=backend)
    assert_close(y, model(torch.tensor(x)[:, None])["wave"][:, 0].detach())


@pytest.mark.parametrize("form", ["safetensors", "nested and prefixed"])
def test_weights_load_as_people_save_them(form, nets, tmp_path):
    model, x = nets("Net", channels=2), noise(2, 999)
    if form == "safetensors":
        save_file(model.state_dict(), tmp_path / "best.pt")
    else:
        state = {f"module._orig_mod.{name}": weight for name, weight in model.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": state}, tmp_path / "best.pt")
    y = load(tmp_path, NODE % ", args: {channels: 2}, channels: 2, layout: CT").process(x, 16000)
    assert_close(y, model(torch.tensor(x))["wave"].detach())


def test_weights_and_rates_that_do_not_fit_are_refused(nets, tmp_path):
    torch.save(nets("Net", width=5).state_dict(), tmp_path / "best.pt")
    with pytest.raises(hopline.HoplineError, match=r":4: node 'n'.*does not fit.*a\.weight"):
        load(tmp_path, NODE % "").plan(16000)
    with pytest.raises(hopline.HoplineError, match="needs 16000 Hz, but 'input' gives 44100 Hz"):
        load(tmp_path, NODE % "").plan(44100)
    torch.save({"state_dict": Path("an object")}, tmp_path / "best.pt")
    with pytest.raises(hopline.HoplineError, match="unsafe to load"):
        load(tmp_path, NODE % "").plan(16000)


def test_a_spectral_model_in_its_own_layout(nets, tmp_path):
    nodes = "s: {type: stft, window: 64, hop: 32}\nn: {type: torch, module: 'nets.py:Masker', layout: BTF}\ni: {type: istft}"
    assert "within" in check(load(tmp_path, nodes), rate=8000, channels=2)["offline"]


def test_a_model_that_cannot_stream_is_refused_and_runs_windowed(nets, tmp_path):
    with pytest.raises(
        hopline.NotStreamable, match=r"(?s):4: node 'n' cannot be streamed.*nets.py:\d+.*mean"
    ):
        load(tmp_path, "n: {type: torch, module: 'nets.py:Whole'}").plan()
    graph, x = (
        load(tmp_path, "n: {type: windowed, module: 'nets.py:Whole', window: 100ms}"),
        noise(2, 9001),
    )
    with pytest.warns(hopline.HoplineWarning, match=r"differs from its offline model by \d\.\d%"):
        assert graph.plan(8000, 2)["latency_ms"]["algorithmic"] == 100
        assert "within 0 " in check(graph, rate=8000, channels=2)["chunking"]
    assert_close(streamed(graph, x, 8000), x - x.mean(1, keepdims=True), 0.05)


def test_check_finds_a_node_that_forgets_and_one_that_hides_its_delay(nets):
    with pytest.raises(CheckFailed, match="FAILED  chunking"):
        check(nets("Stateless"))
    with pytest.raises(CheckFailed, match=r"FAILED  delay: declared 0 ms, measured 2.06 ms"):
        check(nets("Late"))


def test_the_check_command(nets, tmp_path):
    passed = hopline_command(
        "check", "nets.py:Net", "--set", "channels=3", "--shape", "1,3,T", cwd=tmp_path
    )
    assert all(
        f"ok      {name}" in passed.stdout
        for name in ("causality", "delay", "chunking", "reset", "onnx")
    )
    assert "FAILED" in hopline_command("check", "nets.py:Late", status=1, cwd=tmp_path).stdout
    assert "nets.py:" in hopline_command("check", "nets.py:Whole", status=2, cwd=tmp_path).stderr


# Gives its input three steps late, times a gain that is state too. Its cache starts too long.
LAGGING = """
<ir_version: 9, opset_import: ["": 18]>
lagging (float[1, 8] x, float[1, N] cache, float[1] gain) => (float[1, 8] y, float[1, M] next, float[1] same) {
    three = Constant<value_ints = [-3]>()
    eleven = Constant<value_ints = [-11]>()
    end = Constant<value_ints = [99]>()
    axis = Constant<value_ints = [1]>()
    both = Concat<axis = 1>(cache, x)
    late = Slice(both, eleven, three, axis)
    rounded = Round(late)
    y = Mul(rounded, gain)
    next = Slice(both, three, end, axis)
    same = Identity(gain)
}
"""


def test_an_onnx_model_with_delay_scale_and_state_that_changes_shape(tmp_path):
    onnx.save(parser.parse_model(LAGGING), tmp_path / "m.onnx")
    np.save(tmp_path / "cache.npy", np.zeros((1, 20), "f"))
    node = "m: {type: onnx, path: m.onnx, hop: 8, delay: 3, scale: 32768, initial: {gain: 0.5, cache: cache.npy}%s}"
    graph, x = load(tmp_path, node % ""), noise(2, 1003)
    assert_close(streamed(graph, x, 8000), x / 2)
    assert graph.plan(8000)["latency_ms"]["algorithmic"] == 11 / 8
    with graph.open(8000, 2) as first, graph.open(8000, 2) as second:
        first.push(x[:, :77])
        second.load_state(first.save_state())
        assert np.array_equal(first.push(x[:, 77:]), second.push(x[:, 77:]))
    with pytest.raises(hopline.HoplineError, match="Did you mean 'cache'"):
        load(tmp_path, node % ", state: {cach: next}").plan()
    if not torch.cuda.is_available():
        with pytest.raises(hopline.HoplineError, match="could not load its cuda provider"):
            load(tmp_path, node % ", provider: cuda").plan()


def test_silero_vad_matches_its_own_package(tmp_path):
    if not importlib.util.find_spec("silero_vad"):
        pytest.skip("needs silero-vad")
    import silero_vad

    path, x = Path(silero_vad.__file__).parent / "data" / "silero_vad.onnx", read_mono(CLIP, 16000)
    nodes = f"""
        vad: {{type: onnx, path: '{path}', rate: 16000, hop: 512, context: 64, constants: {{sr: 16000}}}}
        speech: {{type: features_out}}
    """
    wanted = silero_vad.load_silero_vad(onnx=True).audio_forward(torch.tensor(x), 16000)[0]
    assert wanted.min() < 0.1 and wanted.max() > 0.9
    assert_close(streamed(load(tmp_path, nodes), x, 16000), wanted)


def test_an_exported_region_runs_in_an_onnx_node(tmp_path):
    path = graph_file(
        tmp_path, "a: {type: stft, window: 64, hop: 32}\nb: {type: gain, db: -20}\nc: {type: istft}"
    )
    hopline_command("export", path, "-o", tmp_path / "m.onnx", "--rate", "8k")
    about = json.loads(onnx.load(tmp_path / "m.onnx").metadata_props[0].value)
    hop, delay, x = about["inputs"][0]["hop"], about["outputs"][0]["delay"], noise(999)
    graph = load(tmp_path, f"m: {{type: onnx, path: m.onnx, hop: {hop}, delay: {delay}}}")
    assert_close(streamed(graph, x, 8000), x / 10)
