"""Graphs from Python, and graphs written back as YAML."""

import inspect
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hopline
from hopline.graph import document, reader
from hopline.graph.fingerprint import fingerprint_of
from hopline.graph.registry import load_object
from hopline.nodes.levels import Delay, Gain

from support.graphs import graph_file, noise
from support.streams import assert_close


class Scale(hopline.HostNode):
    by: float = 1.0

    def process(self, x):
        return x * self.by * getattr(self, "extra", 1)


class Weighted(hopline.TensorNode):
    weights: np.ndarray

    def build(self, inputs):
        return lambda x: x * torch.tensor(self.weights)


CACHED_NODES = """
import hopline, numpy, torch

class Held(hopline.TensorNode):
    weights: numpy.ndarray | None = None

    def build(self, inputs):
        factor = self.factor if self.weights is None else torch.tensor(self.weights)
        return lambda x: x * factor

    def fingerprint(self):
        return ""
"""


@pytest.fixture
def held(tmp_path):
    """A node class in a file of its own, whose compiled form is therefore cached."""
    (tmp_path / "held.py").write_text(CACHED_NODES)
    cls = load_object("held.py:Held", tmp_path)
    assert fingerprint_of(cls()) is not None
    return cls


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def around(what, **params):
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add(what, build.add("audio_in"), **params))
    return build.build()


def reloaded(graph, folder):
    folder.mkdir(exist_ok=True)
    (path := folder / "written.yaml").write_text(graph.to_yaml(), "utf-8")
    return hopline.load(path)


def all_that_runs(graph):
    """The planner reads nothing else of a graph, so graphs that agree in this sound alike."""
    whole = graph.definition
    nodes = [
        (name, type(each.node), repr(each.node), each.sources, each.references)
        for name, each in whole.nodes.items()
    ]
    return nodes, whole.aliases, whole.budget, whole.hop, whole.overload, whole.description


def test_names_graphs_nodes_and_modules_work_together(tmp_path):
    net = nn.Conv1d(1, 1, 3, padding=1)
    halve = hopline.load(graph_file(tmp_path, "a: {type: mix, gains: [0.5]}"))
    build = hopline.GraphBuilder()
    x = build.add(halve, build.add("audio_in"))
    x = build.add("gain", x, db=-20)
    x = build.add(Scale(by="3"), x)
    build.add("audio_out", build.add(net, x))
    given = noise(1, 500)
    wanted = net(torch.tensor(0.15 * given)).detach().numpy()
    assert_close(build.build().process(given, 8000), wanted)


def test_inputs_go_in_order_or_by_name_and_outputs_have_ports():
    build = hopline.GraphBuilder()
    near, far = build.add("audio_in", name="near"), build.add("audio_in", name="far")
    sides = build.add("split", far)
    gap = build.add(Difference(), near, sides.port("1"))
    build.add("audio_out", build.add("bypass", gap, dry=near), name="gap")
    build.add("audio_out", build.add("bypass", dry=near, wet=gap, enabled=True), name="dry")
    build.add("audio_out", build.add("resample", near, like=far), name="same")
    a, b = noise(1, 300), noise(2, 300, seed=1)
    found = build.build().process({"near": a, "far": b}, 8000)
    assert_close(found["gap"], a - b[1:])
    assert_close(found["dry"], a)
    assert_close(found["same"], a)


def test_a_graph_parameter_is_live_and_a_budget_is_held():
    build = hopline.GraphBuilder(latency="10ms")
    level = build.param("level", -20)
    quiet = build.add("gain", build.add("audio_in"), db=level)
    build.add("audio_out", quiet)
    x = noise(1, 999)
    with build.build().open(8000) as stream:
        assert_close(stream.push(x), x / 10)
        stream.set("level", 0)
        assert_close(stream.push(x)[:, 500:], x[:, 500:])
    build.add("audio_out", build.add("istft", build.add("stft", quiet)))
    with pytest.raises(
        hopline.HoplineError, match=r"test_builder.py:\d+: the latency budget is 10"
    ):
        build.build().open(8000)


def test_an_added_graph_can_keep_its_parameters_with_their_names_and_values(tmp_path):
    path = graph_file(tmp_path, "a: {type: gain, db: $level}", head="params: {level: 0}\n")
    inner, build, x = hopline.load(path, level=-20), hopline.GraphBuilder(), noise(1, 999)
    quiet = build.add_with_params(inner, build.add("audio_in"))
    with pytest.raises(hopline.HoplineError, match="'level' is already set"):
        build.add_with_params(inner, quiet)
    build.add("audio_out", quiet)
    for graph in (build.build(), reloaded(build.build(), tmp_path / "elsewhere")):
        with graph.open(8000) as stream:
            assert stream.feed.controls.names == ["level"]
            assert_close(stream.push(x), x / 10)
            stream.set("level", 0)
            assert_close(stream.push(x)[:, 500:], x[:, 500:])


def test_a_module_is_taken_as_it_is_when_it_is_added():
    net = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Dropout())
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(net[0])
    x = noise(1, 100)
    wanted = net[0](torch.tensor(x)).detach().numpy()
    graph = around(net)
    nn.init.constant_(net[0].bias, 9)
    assert_close(graph.process(x, 8000), wanted)
    assert net.training


def test_a_node_object_keeps_what_it_was_given_and_is_not_changed():
    node, x = Scale(by=2), noise(1, 10)
    assert_close(around(node, by=4).process(x, 8000), 4 * x)
    node.extra = 5
    assert_close(around(node).process(x, 8000), 10 * x)
    assert (node.by, node.name) == (2, "")
    with pytest.raises(hopline.HoplineError, match="Give by when you make the object"):
        around(node, by=4)


def test_a_node_whose_parameter_is_an_array_runs_and_is_never_cached(held):
    weights, x = np.float32([[2], [3]]), noise(2, 50)
    graph = around(held(weights=weights))
    weights[:] = 5
    assert_close(graph.process(x, 8000), x * [[2], [3]])
    assert fingerprint_of(graph.definition.nodes["held"].node) is None


def test_a_node_object_with_more_than_its_parameters_is_never_cached(held):
    node, x = held(), noise(1, 50)
    node.factor = torch.tensor(2.0)
    twice = around(node)
    node.factor += 1
    assert_close(twice.process(x, 8000), 2 * x)
    assert_close(around(node).process(x, 8000), 3 * x)


MISTAKES = {
    "no node type 'resampel'.\nDid you mean 'resample'": lambda b, x: b.add("resampel", x),
    "is a graph, not a node type": lambda b, x: b.add("denoise", x),
    "has no parameter 'bd'": lambda b, x: b.add("gain", x, bd=3),
    "db is 'loud'": lambda b, x: b.add(Gain(db="loud"), x),
    "takes 1 input(s), but has 0.\nPass what it reads": lambda b, x: b.add("gain"),
    "in order or by name: wet, dry": lambda b, x: b.add("bypass", x),
    "but has them as wet, dri": lambda b, x: b.add("bypass", x, dri=x),
    "input 'wet' is given twice": lambda b, x: b.add("bypass", x, wet=x),
    "an input must be what `add` returned": lambda b, x: b.add("gain", x, -6),
    "belongs to another GraphBuilder": lambda b, x: hopline.GraphBuilder().add("gain", x),
    "'audio_in' is already set": lambda b, x: b.add("gain", x, name="audio_in"),
    "cannot name a node": lambda b, x: b.add("gain", x, name="a.b"),
    "cannot add <class": lambda b, x: b.add(nn.ReLU, x),
    "takes no `args`": lambda b, x: b.add(nn.ReLU(), x, args={"inplace": True}),
    "has no parameter 'strenght'": lambda b, x: b.add(hopline.load("denoise"), x, strenght=1),
    "Write it as 48ms": lambda b, x: hopline.GraphBuilder(latency=48),
    "has no audio_out": lambda b, x: b.build(),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_names_the_callers_line_and_leaves_the_builder_usable(words):
    build, mistake = hopline.GraphBuilder(), MISTAKES[words]
    audio = build.add("audio_in")
    with pytest.raises(hopline.HoplineError, match=re.escape(words)) as raised:
        mistake(build, audio)
    assert str(raised.value).startswith(f"{__file__}:{mistake.__code__.co_firstlineno}: ")
    build.add("audio_out", audio)
    assert list(build.build().definition.nodes) == ["audio_in", "audio_out"]


def test_a_mistake_that_shows_only_in_planning_names_the_line_too():
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add("istft", build.add("audio_in")))
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(hopline.HoplineError, match=f"test_builder.py:{line}: node 'istft' needs"):
        build.build().plan()


@pytest.mark.parametrize("name", reader.shipped())
def test_a_shipped_graph_comes_back_from_its_yaml(name, tmp_path):
    graph = hopline.load(name)
    again = reloaded(graph, tmp_path)
    assert all_that_runs(again) == all_that_runs(graph)
    assert again.to_yaml() == graph.to_yaml()


def test_settings_are_written_and_includes_keep_their_names(tmp_path):
    graph = hopline.load("podcast", strength=0.5, latency="90ms", **{"clean.gain": -3})
    assert all_that_runs(reloaded(graph, tmp_path)) == all_that_runs(graph)
    inner = around(hopline.load("denoise", strength=0.5), gain=-3)
    assert "{type: graph, from: audio_in, path: denoise, strength: 0.5" in inner.to_yaml()
    outer = around(inner, **{"denoise.bypass": True})
    assert all_that_runs(reloaded(outer, tmp_path)) == all_that_runs(outer)
    assert any(name.startswith("graph/denoise/") for name in outer.definition.nodes)


def test_written_yaml_works_from_another_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "own.py").write_text(
        "import hopline, torch\n"
        "def Net(): return torch.nn.Conv1d(1, 1, 1, bias=False)\n"
        "class Negate(hopline.HostNode):\n"
        "    def process(self, x): return -x\n"
    )
    torch.save({"weight": torch.full((1, 1, 1), 3.0)}, home / "net.pt")
    graph_file(
        home,
        "a: {type: torch, module: 'own.py:Net', weights: $w}",
        "net.yaml",
        "params: {w: null}\n",
    )
    graph_file(home, "b: {type: graph, path: net.yaml, w: net.pt}\nc: {type: 'own.py:Negate'}")
    monkeypatch.chdir(home)
    build = hopline.GraphBuilder()
    x = build.add(hopline.load("graph.yaml"), build.add("audio_in"))
    x = build.add("torch", x, module="own.py:Net", weights=build.param("w", Path("net.pt")))
    x = build.add(Delay(time=Fraction(1, 8000)), x)
    build.add("audio_out", build.add(Scale(by=2), x))
    graph = build.build()
    monkeypatch.chdir(tmp_path)
    given = noise(100)
    wanted = -18 * np.pad(given, (1, 0))[:100]
    assert_close(reloaded(graph, tmp_path / "away").process(given, 8000), wanted)


@pytest.mark.parametrize(
    "text", ["$5", "$$", "1e3", "no", "007", "1:30", "a\xa0b", "1,5", "a: {b}\n# c", "~", ""]
)
def test_text_stays_text(text, tmp_path):
    build = hopline.GraphBuilder(description=text)
    x = build.add("text", build.add("video_in"), text=text)
    build.add("video_out", build.add("text", x, text=build.param("title", text)))
    graph = build.build()
    assert all_that_runs(reloaded(graph, tmp_path)) == all_that_runs(graph)


@pytest.mark.parametrize(
    "text", ["Episode #12. Dr. Oz", "A talk: by me", "#204060", "- a", "*", "5%"]
)
def test_text_that_is_set_stays_whole(text):
    assert document.read_value(text) == text


def test_text_that_looks_like_another_type_works_or_asks_for_quotes():
    graph = hopline.load("captions", language=document.read_value("no"))
    assert "no" in [getattr(x.node, "language", None) for x in graph.definition.nodes.values()]
    with pytest.raises(hopline.HoplineError, match="""--set "prompt='2024'"""):
        hopline.load("captions", prompt=document.read_value("1999"))
    assert document.read_value("'1999'") == "1999"


def test_unquoted_words_mean_what_they_did_in_version_1():
    words = "[no, On, ~, 1e-3, 1_000, 0x10, -.5e+1, .5, 2., 016000, 1:30, 2020-01-01, 0.5e1]"
    meant = [
        False,
        True,
        None,
        0.001,
        1000,
        16,
        "-.5e+1",
        0.5,
        2.0,
        "016000",
        "1:30",
        "2020-01-01",
        5.0,
    ]
    assert repr(document.read_value(words)) == repr(meant)


def test_what_is_only_in_memory_is_refused():
    class Local(Scale):
        pass

    holder = Scale()
    holder.extra = 2
    refusals = {
        "the module of node 'relu', a ReLU, is only in memory.\nPut its class": nn.ReLU(),
        "the weights of node 'weighted', a ndarray": Weighted(weights=np.ones(1)),
        "the class of node 'local', Local, is only in memory": Local(),
        "holds 'extra', which is only in memory": holder,
    }
    for words, part in refusals.items():
        for graph in (around(part), around(around(part))):
            with pytest.raises(hopline.HoplineError, match=rf"test_builder.py:\d+: .*{words}"):
                graph.to_yaml()


@pytest.mark.parametrize("name", ["binaural", "codec", "podcast", "upscale", "vocode"])
def test_the_parameters_of_shipped_graphs_do_not_keep_them_from_the_cache(name):
    nodes = [each.node for each in hopline.load(name).definition.nodes.values()]
    compiled = [node for node in nodes if isinstance(node, hopline.TensorNode)]
    assert compiled and None not in map(fingerprint_of, compiled)
