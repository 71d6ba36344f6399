"""The trainer, its solver and its compression, on a user's velocity network."""

import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hopline
from hopline.models.flow.tasks import VelocityConfig
from hopline.tools import scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.examples import BLOCK
from support.graphs import decibels, graph_file
from support.programs import ROOT, encode, hopline_command, needs_data

NETWORKS = """
import torch
import torch.nn.functional as F
from torch import nn


class Samples(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(2, 16, 9), nn.Conv1d(16, 1, 1)

    def forward(self, x, t, heard):
        return self.second(self.first(F.pad(torch.cat([x, heard], 1), (8, 0))))


class BatchSecond(Samples):
    def forward(self, x, t, heard):
        return super().forward(x.permute(1, 2, 0), t, heard.permute(1, 2, 0)).permute(2, 0, 1)


class Pictures(nn.Conv2d):
    def __init__(self):
        super().__init__(6, 3, 3, padding=1)

    def forward(self, x, t, noisy):
        return super().forward(torch.cat([x, noisy], 1))


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def forward(self, x, t, heard):
        return 0 * x + self.value


class CountsSilence(Constant):
    def __init__(self):
        super().__init__()
        self.register_buffer("silent", torch.zeros(()))

    def forward(self, x, t, heard):
        if self.training:
            self.silent += (heard == 0).all(-1).sum()
        return super().forward(x, t, heard)


class Shortens(Samples):
    def forward(self, x, t, heard):
        return super().forward(x, t, heard)[..., 1:]
"""
SPEECH = ("--speech", "speech", "--batch", 2, "--device", "cpu")


def flow_graph(folder, network, settings="", before="", after=""):
    (folder / "net.py").write_text(NETWORKS)
    flow = f"flow: {{type: flow, velocity: 'net.py:{network}', weights: w.safetensors, {settings}}}"
    return graph_file(folder, "\n".join(filter(None, [before, flow, after])))


@pytest.fixture(scope="module")
def speech():
    return read_mono(CLIP, 16000)[16000:32000]


@pytest.mark.parametrize(
    ("network", "settings", "enough"),
    [
        ("Samples", "sigma: 0.01", 150),
        pytest.param(
            "Samples", "sigma: 0.01, predicts: end, noise_shape: [1]", 450, marks=pytest.mark.long
        ),
        ("BatchSecond", "sigma: 0.01, layout: TBC", 150),
    ],
)
def test_it_learns_the_path_that_its_node_solves(
    network, settings, enough, command, speech, tmp_path
):
    graph, errors = flow_graph(tmp_path, network, settings), []
    for steps in (0, enough):
        path = tmp_path / f"{steps}.safetensors"
        command("train", "rephase", "--graph", graph, *SPEECH, "--steps", steps, "-o", path)
        made = hopline.load(graph, **{"flow.weights": path}).process(speech, 16000)
        errors.append(decibels(made - speech))
    assert errors[1] < decibels(speech) - 12 < errors[0]


def test_the_path_ends_at_the_node_that_the_rest_of_the_graph_undoes(command, tmp_path):
    """`plain` is the nearest node of the right form, but only `loud` is undone."""
    before = "loud: {type: gain, db: 20}\nplain: {type: gain, db: -20}"
    graph = flow_graph(
        tmp_path, "Constant", "sigma: 0, predicts: end", before, "back: {type: gain, db: -20}"
    )

    def loss(*options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        arguments = ("--graph", graph, *SPEECH, "--steps", 50, "-o", path, *options)
        return command("train", "rephase", *arguments).stderr.partition("loss ")[2].split()[0]

    assert loss() == loss("--target", "loud") != loss("--target", "plain")


@pytest.mark.parametrize(("guidance", "least", "most"), [(1, 0, 0), (2, 3, 20)])
def test_only_guidance_drops_conditions(guidance, least, most, command, tmp_path):
    graph = flow_graph(tmp_path, "CountsSilence", f"guidance: {guidance}")
    path = tmp_path / "w.safetensors"
    command("train", "rephase", "--graph", graph, *SPEECH, "--steps", 50, "-o", path)
    assert least <= load_file(path)["silent"] <= most  # of 100 clips


def test_a_solver_and_a_compression_go_into_the_weights(command, speech, tmp_path):
    graph = flow_graph(tmp_path, "Samples", "sigma: 0.01")
    first, solved, small = (tmp_path / f"{name}.safetensors" for name in ("w", "solved", "small"))
    command("train", "rephase", "--graph", graph, *SPEECH, "--steps", 40, "-o", first)
    own = ("--graph", graph, "--task", "rephase", *SPEECH, "--steps", 3)
    command("train", "solver", *own, "--from", first, "--calls", 3, "-o", solved)
    command("compress", solved, *own, "--rank", 2, "-o", small)
    torch.testing.assert_close(load_file(solved), load_file(first))
    config = VelocityConfig.of(small)
    assert (config.rank, len(config.learned.weights)) == (2, 3)
    assert "first.0.weight" in load_file(small)
    settings = {"flow.weights": small, "flow.solver": "learned"}
    made = hopline.load(graph, **settings).process(speech, 16000)
    assert decibels(made - speech) < decibels(speech) - 3
    with pytest.raises(hopline.HoplineError, match="compressed already"):
        command("compress", small, *own, "-o", tmp_path / "again.safetensors")


@pytest.mark.long
def test_a_flow_on_pictures_learns_and_gets_a_solver(command, tmp_path):
    (tmp_path / "net.py").write_text(NETWORKS)
    (graph := tmp_path / "video.yaml").write_text(
        "version: 1\nnodes:\n  input: {type: video_in}\n"
        "  flow: {type: flow, velocity: 'net.py:Pictures', sigma: 0.01, layout: BCHW}\n"
        "  output: {type: video_out}\n"
    )
    own = ("--graph", graph, "--video", "video", "--batch", 1, "--device", "cpu")
    frames, errors = np.full((2, 16, 16, 3), 100, np.uint8), []
    for steps in (0, 40):
        path = tmp_path / f"{steps}.safetensors"
        command("train", "video-denoise", *own, "--steps", steps, "-o", path)
        made = hopline.load(graph, **{"flow.weights": path}).process(frames, 30)
        errors.append(abs(made - 100.0).mean())
    assert errors[1] < errors[0] / 2
    solver = ("--task", "video-denoise", "--from", path, "--steps", 1, "--calls", 2)
    command("train", "solver", *own, *solver, "-o", solved := tmp_path / "solved.safetensors")
    assert len(VelocityConfig.of(solved).learned.weights) == 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"network": "Shortens"}, "The two must match"),
        ({"after": "g: {type: gain, db: -20}"}, "no node gives what 'flow' should make"),
        ({"after": "r: {type: resample, rate: 8000}"}, "does not give what it takes"),
        (
            {
                "before": "r: {type: resample, rate: 8000}",
                "after": "b: {type: resample, like: input}",
            },
            "node 'r' cannot run in training",
        ),
    ],
)
def test_a_graph_that_cannot_be_trained_is_told_why(parts, message, command, tmp_path):
    graph = flow_graph(tmp_path, **{"network": "Samples"} | parts)
    with pytest.raises(hopline.HoplineError, match=message):
        command("train", "rephase", "--graph", graph, *SPEECH, "-o", tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train rephase --graph denoise", "has 0 `flow` nodes with a `velocity`"),
        ("train vad --graph rephase-transformer", "cannot be trained for vad"),
        ("train solver --graph rephase-transformer --from rephase-transformer", "--task denoise"),
        ("train solver --from rephase-transformer", "Name its graph with --graph"),
    ],
)
def test_a_wrong_command_is_told_the_right_one(words, message, command):
    with pytest.raises(hopline.HoplineError, match=message):
        command(*words.split(), *SPEECH)


def blocks_of_the_worked_example():
    return BLOCK.findall((ROOT / "docs/flow-example.md").read_text("utf-8"))


def test_the_worked_example_shows_the_shipped_network():
    network = next(code for _, title, code in blocks_of_the_worked_example() if title == "net.py")
    assert network == (ROOT / "models/flow/example.py").read_text("utf-8")
    assert len(network.splitlines()) < 80


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_worked_example_runs(speech, tmp_path, monkeypatch):
    """With less training. Whether it keeps to the clock is for the benchmarks."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean_speech").mkdir()
    encode("clean_speech/a.wav", read_mono(CLIP, 16000), 16000)
    encode("speech.wav", speech, 16000)
    for _, title, code in blocks_of_the_worked_example():
        if title:
            (tmp_path / title).write_text(code, "utf-8")
            continue
        for _, *words in map(shlex.split, code.splitlines()):
            if not {"mic", "--realtime"} & set(words):
                hopline_command(*words, *(("--steps", 10) if "train" in words else ()))
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")
    for name in ("made.wav", "solved.wav"):
        assert abs(decibels(read_mono(tmp_path / name, 16000)) - decibels(speech)) < 4


@needs_data
@pytest.mark.long
def test_the_shipped_example_gains_from_more_calls_and_keeps_its_level(some_speech):
    one, five = (
        scoring.means(list(scoring.cases(graph, some_speech)))["output"]
        for graph in (hopline.load("rephase-transformer", steps=steps) for steps in (1, 5))
    )
    assert five["pesq"] >= one["pesq"] + 1
    assert abs(five["level"]) < 1.5 and abs(one["level"]) < 4
