"""New weights in a stream that is running."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import hopline
from hopline.backends.cpu import machine
from hopline.compiler.analysis import Analysis
from hopline.models.header import shipped_models

from support.graphs import noise, streamed
from support.streams import assert_close, every_backend

RATE, HALF = 8000, 640
REACH = 16  # samples, after which no cache holds anything that the former weights made


class Folded(nn.Module):
    """Hardly any of its weights reach the Program as they are stored."""

    def __init__(self, width=6):
        super().__init__()
        self.first, self.norm = weight_norm(nn.Conv1d(1, width, 3)), nn.BatchNorm1d(width)
        self.up, self.last = nn.ConvTranspose1d(width, 3, 4, 2), nn.Linear(3, 1)
        self.log_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        y = self.up(self.norm(self.first(F.pad(x, (2, 0)))).tanh())[..., :-2:2]
        return self.last(y.mT).mT * self.log_gain.exp()


class Velocity(Folded):
    def forward(self, x, t, condition):
        return super().forward(x + condition * t[:, None, None])


class ReadInPython(Folded):
    def forward(self, x):
        return super().forward(x) + self.last.bias.item()


def trained(seed, kind=Folded, **args):
    torch.manual_seed(seed)
    model = kind(**args).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.3 * torch.rand(tensor.shape))
    return model


def graph_of(model):
    build = hopline.GraphBuilder()
    audio = build.add("audio_in")
    if isinstance(model, Velocity):
        audio = build.add("flow", audio, name="net", velocity=model, steps=2, sigma=0.1)
    else:
        audio = build.add(model, audio, name="net")
    build.add("audio_out", build.add("gain", audio, db=0))
    return build.build()


def offline(model, x):
    return model(torch.tensor(x)[None, None])[0, 0].detach().numpy()


@pytest.fixture
def saved(tmp_path):
    def save(model):
        torch.save(model.state_dict(), tmp_path / "best.pt")
        return tmp_path / "best.pt"

    return save


@pytest.fixture
def forbid_compiling(monkeypatch):
    def fail(*_):
        pytest.fail("it compiled")

    def forbid():
        monkeypatch.setattr(Analysis, "__init__", fail)
        monkeypatch.setattr(machine.llvm.TargetMachine, "emit_object", fail)

    return forbid


@pytest.fixture(scope="module")
def graph():
    return graph_of(trained(0))


@every_backend
def test_weights_change_between_two_hops_without_compiling(backend, graph, saved, forbid_compiling):
    x = noise(HALF)
    with graph.open(RATE, backend=backend) as stream, graph.open(RATE, backend=backend) as other:
        assert_close(stream.push(x), offline(trained(0), x))
        forbid_compiling()
        for seed in (1, 2):  # from one path, as when training overwrites its checkpoint
            stream.load_weights("net", saved(trained(seed)))
            assert_close(stream.push(x)[REACH:], offline(trained(seed), x)[REACH:])
        assert_close(other.push(x), offline(trained(0), x))


def test_the_same_weights_change_no_bit(graph, saved):
    x = noise(2 * HALF)
    with graph.open(RATE) as stream:
        head = stream.push(x[: HALF + 5])
        stream.load_weights("net", saved(trained(0)))
        found = np.concatenate([head, stream.push(x[HALF + 5 :]), stream.flush()])
    assert np.array_equal(found, streamed(graph, x, RATE))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*low precision")
def test_narrow_weights_are_narrowed_again(saved, forbid_compiling):
    x, (old, new) = noise(HALF), (trained(seed, width=1400) for seed in (0, 1))
    wanted = streamed(graph_of(new), x, RATE, backend="native+int8")
    with graph_of(old).open(RATE, backend="native+int8") as stream:
        forbid_compiling()
        stream.load_weights("net", saved(new))
        assert_close(stream.push(x), wanted, 1e-6)


@pytest.mark.parametrize("old", [lambda: Folded().eval(), lambda: trained(0, ReadInPython)])
def test_weights_that_were_built_into_the_code_are_compiled_again(old, saved, caplog):
    """Here a fresh norm's zeros and ones, and a number that has left torch."""
    x, model = noise(HALF), old()
    new = trained(1, type(model))
    with graph_of(model).open(RATE) as stream:
        stream.push(x)
        stream.load_weights("net", saved(new))
        assert_close(stream.push(x)[REACH:], offline(new, x)[REACH:])
    assert "need compiling" in caplog.text


class Limited(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.register_buffer("limit", torch.tensor(limit))

    def forward(self, x):
        return x.clamp(max=self.limit.item()) if self.limit else x * 1


@pytest.mark.parametrize("old", [9.0, 0.0])
def test_a_limit_that_python_reads_changes_though_noise_never_reaches_it(old, saved):
    x = np.full(HALF, 5, "f")
    with graph_of(nn.Sequential(Limited(old), Limited(20.0))).open(RATE) as stream:
        stream.load_weights("net", saved(nn.Sequential(Limited(3.0), Limited(20.0))))
        assert_close(stream.push(x), np.full(HALF, 3, "f"))


def test_what_does_not_fit_is_refused_and_the_stream_goes_on(graph, saved, tmp_path):
    x, wider = noise(2 * HALF), saved(trained(1, width=7))
    with graph.open(RATE) as stream:
        head = stream.push(x[:HALF])
        for node, path, message in [
            ("net", wider, "does not fit the model.*size mismatch"),
            ("net", tmp_path / "none.pt", "cannot read"),
            ("nett", wider, "Did you mean 'net'"),
            ("gain", wider, "takes no file of weights"),
            ("audio_in", wider, "is not compiled"),
        ]:
            with pytest.raises(hopline.HoplineError, match=message):
                stream.load_weights(node, path)
        assert_close(np.concatenate([head, stream.push(x[HALF:])]), offline(trained(0), x))


def test_weights_that_are_not_finite_are_refused(graph, saved):
    diverged = trained(1)
    diverged.last.weight.data[0, 0] = torch.nan
    with graph.open(RATE) as stream, pytest.raises(hopline.HoplineError, match="NaN"):
        stream.load_weights("net", saved(diverged))


def test_saved_state_belongs_to_the_new_weights(graph, saved):
    x = noise(HALF)
    with graph.open(RATE) as stream, graph_of(trained(1)).open(RATE) as same:
        stream.push(x)
        stream.load_weights("net", saved(trained(1)))
        same.load_state(state := stream.save_state())
        assert_close(same.push(x), stream.push(x), 1e-6)
    with graph.open(RATE) as former, pytest.raises(hopline.HoplineError, match="other weights"):
        former.load_state(state)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_pool_changes_weights_for_all_its_streams_or_for_none(slots, graph, saved):
    x, path = noise(HALF), saved(trained(1))
    with graph.open_pool(slots, RATE, realtime=False) as pool:
        streams = [pool.open() for _ in range(slots)]
        pool.push(streams, [x] * slots)
        with pytest.raises(hopline.HoplineError, match=r"pool\.load_weights"):
            streams[0].load_weights("net", path)
        pool.load_weights("net", path)
        for y in pool.push(streams, [x] * slots):
            assert_close(y[REACH:], offline(trained(1), x)[REACH:])


def test_another_thread_loads_while_the_hops_go_on(graph, saved):
    x, path, chunks = noise(HALF), saved(trained(1)), []
    old, new = (offline(trained(seed), x)[REACH:] for seed in (0, 1))
    with graph.open(RATE) as stream:
        loading = threading.Thread(target=stream.load_weights, args=("net", path))
        loading.start()
        while loading.is_alive():
            chunks.append(stream.push(x)[REACH:])
            loading.join(0.001)
        chunks.append(stream.push(x)[REACH:])
    still_old = sum(np.allclose(chunk, old, atol=1e-4) for chunk in chunks)
    assert 1 < still_old < len(chunks)
    assert np.allclose(chunks[still_old:], new, atol=1e-4)


@pytest.mark.long
def test_a_flow_keeps_its_new_weights_at_every_number_of_steps(saved, caplog):
    x, old, new = noise(2400), trained(0, Velocity), trained(1, Velocity)
    with graph_of(old).open(RATE) as stream, graph_of(new).open(RATE) as wanted:
        for turn, steps in enumerate((1, 2, 1)):
            for each in (stream, wanted):
                each.set("net.steps", steps)
                each.push(x[:32])
            if turn == 0:  # in the middle of the crossfade
                stream.load_weights("net", saved(new))
                stream.load_state(stream.save_state())
            assert_close(stream.push(x)[-HALF:], wanted.push(x)[-HALF:])
    assert "need compiling" not in caplog.text


SHIPPED = """
import sys
import numpy as np
import hopline

x = np.random.default_rng(0).normal(0, 0.1, 16000).astype("f")
with hopline.load("rephase", steps=1).open(16000) as stream:
    if sys.argv[1:]:
        try:
            stream.load_weights("flow", "vocode")
        except hopline.HoplineError:
            stream.load_weights("flow", sys.argv[1])
            np.save(sys.argv[2], stream.push(x))
        assert "torch" not in sys.modules
"""


@pytest.mark.long
def test_a_shipped_model_takes_new_weights_after_a_cached_start_without_torch(tmp_path):
    from safetensors import safe_open
    from safetensors.torch import save_file

    with safe_open(shipped_models()["rephase"], "pt") as file:
        tuned = {name: file.get_tensor(name) * 0.9 for name in file.keys()}  # noqa: SIM118
        save_file(tuned, path := tmp_path / "tuned.safetensors", file.metadata())
    for arguments in ((), (path, tmp_path / "out.npy")):
        subprocess.run([sys.executable, "-c", SHIPPED, *arguments], check=True)
    with hopline.load("rephase", steps=1, model=str(path)).open(16000) as stream:
        wanted = stream.push(np.random.default_rng(0).normal(0, 0.1, 16000).astype("f"))
    assert_close(np.load(tmp_path / "out.npy"), wanted, 1e-6)
