"""Graph files: what they can say, and what a mistake in one is told."""

import random

import numpy as np
import pytest

import hopline
from hopline.graph import reader

from support.graphs import graph_file, load, noise
from support.streams import assert_close

MISTAKES = {
    "a: {type: resampel}": r"graph.yaml:4: there is no node type 'resampel'.\nDid you mean 'resample'",
    "a: {type: gain, dB_: 3}": r":4: node 'a' has no parameter 'db_'.\nDid you mean 'db'",
    "a: {type: gain, db: loud}": r":4: node 'a': db is 'loud': it should be a valid number",
    "a: {type: gain, db: .nan}": r":4: node 'a': db is nan",
    "a: {type: resample, rate: 16}": r":4: .*16 Hz is not a sample rate",
    "a: {type: resample}": r":4: node 'a': give either `rate` or `like`",
    "a: {type: delay, time: 48}": r":4: .*Write it as 48ms",
    "a: {type: torch}": r":4: node 'a' needs 'module'",
    "a: {type: gain, from: inpt}": r":4: there is no node 'inpt'.\nDid you mean 'input'",
    "a: {type: gain, from: input.left}": r":4: 'input' has no output 'left'",
    "a: {type: bypass}": r":4: node 'a' takes 2 input.*\nWrite `from: {wet: NODE, dry: NODE}`",
    "a: {type: gain, from: b}\nb: {type: gain}": r":4: these nodes form a cycle: a -> b -> a",
    "a: {type: gain}\na: {type: gain}": r":5: 'a' is already set at .*:4",
    "a: {type: gain, db: $loud}": r":4: 'loud' is not under `params:`",
    "a: {type: gain": r":5: not valid YAML",
    "a: !!python/object/apply:os.getcwd []": r":4: tags are not allowed",
    "a: {type: graph, path: graph.yaml}": r":4: graph.yaml includes itself",
    "a: {type: graph, path: gone.yaml}": r":4: cannot read .*gone.yaml",
    "a: {type: gain}\nb: {type: gain, from: input}": r":4: nothing reads node 'a'",
    "a: {type: istft}": r":4: node 'a' needs spectrum, but 'input' gives audio.\nAdd before it:  stft",
    "a: {type: stft}": r":5: node 'output' needs audio, but 'a' gives spectrum",
    "a: {type: stft}\nflow: {type: flow, model: dereverb}\nb: {type: istft}": (
        r":5: node 'flow' needs 16000 Hz, but 'a' gives 48000 Hz.\n"
        r"Add before its stft:  narrow: {type: resample, rate: 16000}"
    ),
    "a: {type: resample, rate: 8k}\nb: {type: mix, from: [input, a]}": r":5: node 'b' needs 48000 Hz",
    "a: {type: mix, from: [input], gains: [1, 2]}": r":4: node 'a': it has 1 inputs but 2 gains",
    "a: {type: delay, time: 9999s}": r":4: node 'a': it would hold over",
}


@pytest.mark.parametrize("nodes", MISTAKES)
def test_a_mistake_is_told_with_its_line_and_fix(nodes, tmp_path):
    with pytest.raises(hopline.HoplineError, match=MISTAKES[nodes]):
        load(tmp_path, nodes).plan()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes: {}", "has no version"),
        ("version: 2\nnodes: {}", "has version 2.\nUpgrade"),
        ("version: 1\nlatncy: 3ms", "Did you mean 'latency'"),
        ("version: 1\nnodes:\n\ta: {}", "not tabs"),
        ("", "expected a graph"),
        ("a: &a [*a]", "aliases"),
        ("[" * 5000, "levels|nesting"),
    ],
)
def test_a_file_that_is_no_graph_says_so(text, message, tmp_path):
    (path := tmp_path / "g.yaml").write_text(text)
    with pytest.raises(hopline.HoplineError, match=message):
        hopline.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_graph_is_read_as_people_type_and_save_it(encoding, tmp_path):
    clean = load(tmp_path, "a: {type: resample, rate: 16000}", head="latency: 48ms\n")
    typed = "Version: 1\nLatency: 48 ms\nNodes:\n input: {Type: Audio_In}\n\n a: {type: resample, Rate: 16 kHz}\n output: {type: audio_out}"
    (path := tmp_path / "typed.yaml").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    assert hopline.load(path).plan()["latency_ms"] == clean.plan()["latency_ms"]


def test_no_break_spaces_indent_but_stay_in_quoted_text(tmp_path):
    text = graph_file(tmp_path, "a: {type: gain}", head="description: 'é : 1 €'\n").read_text()
    (path := tmp_path / "pasted.yaml").write_text(text.replace(" ", "\xa0"), "utf-8")
    assert hopline.load(path).definition.description == "é\xa0:\xa01\xa0€"


def test_settings_reach_graph_and_node_parameters(tmp_path):
    nodes, x = "a: {type: gain, db: $level}\nb: {type: gain}", noise(1, 100)
    assert_close(load(tmp_path, nodes, "params: {level: 20}\n").process(x, 8000), 10 * x)
    graph = load(tmp_path, nodes, "params: {level: 20}\n", level=-20, **{"b.db": -20})
    assert_close(graph.process(x, 8000), x / 100)
    with pytest.raises(hopline.HoplineError, match="Did you mean 'level'"):
        load(tmp_path, nodes, "params: {level: 20}\n", levl=3)


def test_an_included_graph_has_ports_parameters_and_its_own_folder(tmp_path):
    (inner := tmp_path / "parts").mkdir()
    graph_file(inner, "g: {type: gain, db: $db}", "quiet.yaml", "params: {db: 0}\n")
    nodes = """
        a: {type: audio_in}
        b: {type: audio_in}
        soft: {type: graph, path: quiet.yaml, db: $db}
        both: {type: mix, from: [a, soft]}
        sum: {type: audio_out}
        second: {type: audio_out, from: soft}
    """
    graph_file(inner, nodes, "pair.yaml", "params: {db: 0}\n")
    nodes = """
        twice: {type: mix, from: [input, input]}
        pair: {type: graph, path: parts/pair.yaml, from: {a: input, b: twice}, db: $level}
        out: {type: merge, from: [pair.sum, pair.second]}
    """
    graph, x = load(tmp_path, nodes, "params: {level: -20}\n"), noise(1, 999)
    assert_close(graph.process(x, 8000), np.concatenate([1.2 * x, 0.2 * x]))
    with graph.open(8000) as stream:
        stream.set("level", 0)
        assert_close(stream.push(x)[1, 500:], 2 * x[0, 500:])


@pytest.mark.long
def test_a_mangled_graph_loads_or_is_refused_clearly(tmp_path):
    rng, text = random.Random(0), reader.shipped()["denoise"].read_text()
    pieces = [
        *"{}[]:,$&*!-#\n\t '\"?|>%",
        "null",
        "1e99",
        "from",
        "type",
        "<<",
        "\x00",
        "é",
        ".inf",
    ]
    refused = 0
    for _ in range(1500):
        mangled = text
        for at in rng.sample(range(len(text)), rng.randint(1, 3)):
            mangled = mangled[:at] + rng.choice(pieces) + mangled[at + rng.choice([0, 1, 5, 30]) :]
        (path := tmp_path / "mangled.yaml").write_text(mangled, "utf-8")
        try:
            hopline.load(path)
        except hopline.HoplineError as error:
            refused += 1
            assert "mangled.yaml:" in str(error)
    assert 1000 < refused < 1500


def test_a_graph_extends_another_with_new_defaults_and_the_same_node_names(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    nodes = "a: {type: gain, db: $level}\nb: {type: gain}"
    graph_file(parts, nodes, "base.yaml", "latency: 1ms\nparams: {level: 0}\n")
    (path := tmp_path / "loud.yaml").write_text(
        "version: 1\nextends: parts/base.yaml\nlatency: 50ms\nparams: {level: 40, b.db: -20}"
    )
    x = noise(1, 100)
    assert_close(hopline.load(path).process(x, 8000), 10 * x)
    assert_close(hopline.load(path, level=20, **{"b.db": 0}).process(x, 8000), 10 * x)
    for rest, message in {
        "extends: denoise\nparams: {strenght: 1}": r":3: denoise.yaml has no parameter 'strenght'",
        "extends: denoise\nnodes: {}": r":3: a graph that extends another has no nodes",
        "extends: denois": r":2: there is no graph 'denois'",
        "extends: loud.yaml": r":2: .*goes in a circle",
    }.items():
        path.write_text(f"version: 1\n{rest}")
        with pytest.raises(hopline.HoplineError, match=message):
            hopline.load(path)
