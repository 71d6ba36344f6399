"""The torch and windowed nodes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import hopline
from hopline.graph.registry import load_object
from hopline.testing import CheckFailed, check

from support.commands import invoke
from support.graphs import load, noise, streamed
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

class Levelled(nn.Module):
    def forward(self, x):
        return x / x.std(-1, keepdim=True)

class Steered(nn.Module):
    def forward(self, x, values):
        return x * values.sum(1, keepdim=True)

class ForOneItem(nn.Module):
    def forward(self, x, other):
        return x * other[:, 0]

class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pace", torch.tensor(1 + 2**-30, dtype=torch.float64))
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    def forward(self, x):
        return x * self.gain * ((self.pace - 1) * 2**30).float()

def doubled():
    return Net().double()

shared = Net()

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


def test_the_check_command(nets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = invoke("check", "nets.py:Net", "--set", "channels=3", "--shape", "1,3,T").stdout
    for name in ("causality", "delay", "chunking", "reset", "onnx"):
        assert f"ok      {name}" in said


@pytest.mark.long
def test_the_check_command_tells_a_failure_from_a_refusal_by_its_status(nets, tmp_path):
    assert "FAILED" in hopline_command("check", "nets.py:Late", status=1, cwd=tmp_path).stdout
    assert "nets.py:" in hopline_command("check", "nets.py:Whole", status=2, cwd=tmp_path).stderr


def test_the_error_of_windows_is_measured_where_the_level_moves(nets, tmp_path):
    with pytest.warns(hopline.HoplineWarning, match=r"offline model by \d{2,}\.\d%"):
        load(tmp_path, "n: {type: windowed, module: 'nets.py:Levelled', window: 1s}").plan(8000)


def test_one_input_s_values_are_never_another_s_batch(nets, tmp_path):
    nodes = "p: {type: pose}\nn: {type: torch, module: 'nets.py:Steered', from: [input, p]%s}"
    with pytest.raises(
        hopline.HoplineError, match=r"batches of \[1, 14\].*\n.*channels: \[1, 14\]"
    ):
        load(tmp_path, nodes % "").plan(8000)
    x = noise(2, 999)  # a pose at rest holds three ones
    assert_close(load(tmp_path, nodes % ", channels: [1, 14]").process(x, 8000), 3 * x)


@pytest.mark.parametrize("model", ["Steered", "ForOneItem"])
@pytest.mark.parametrize("other", ["input", "mono"])
def test_each_channel_meets_only_its_own_channel_of_another_input(model, other, nets, tmp_path):
    nodes = "mono: {type: downmix}\n" if other == "mono" else ""
    nodes += f"n: {{type: torch, module: 'nets.py:{model}', from: [input, {other}]}}"
    x = noise(2, 999)
    assert_close(
        streamed(load(tmp_path, nodes), x, 8000), x * (x.mean(0) if other == "mono" else x)
    )


def test_a_model_keeps_its_float64(nets, tmp_path):
    x = noise(1, 999)
    assert_close(load(tmp_path, "n: {type: torch, module: 'nets.py:Clock'}").process(x, 8000), x)
    model = nets("doubled")
    torch.save(model.state_dict(), tmp_path / "best.pt")
    y = load(tmp_path, NODE.replace(":Net", ":doubled") % "").process(x, 16000)
    assert y.dtype == np.float32
    assert_close(y, model(torch.tensor(x).double())["wave"].detach().float())


def test_two_nodes_give_one_module_their_own_weights(nets, tmp_path):
    models, x = [nets("Net"), nets("Net")], noise(1, 1000)
    nodes = ""
    for index, model in enumerate(models):
        torch.save(model.state_dict(), tmp_path / f"{index}.pt")
        nodes += f"n{index}: {{type: torch, module: 'nets.py:shared', output: wave, weights: {index}.pt}}\n"
    wanted = models[1](models[0](torch.tensor(x))["wave"])["wave"].detach()
    assert_close(load(tmp_path, nodes).process(x, 8000), wanted)
