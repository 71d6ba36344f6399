"""What is too large is refused before it is built, and no file can run code unasked."""

import contextlib
import dataclasses
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import hopline
from hopline import cache, units
from hopline.backends.cpu import executor, machine
from hopline.models.header import shipped_models

from support.graphs import graph_file, load, noise
from support.programs import ROOT
from support.streams import assert_close


def repeated(line, count):
    return "\n".join(line.format(n=n, before=n - 1) for n in range(1, count + 1))


TOO_LARGE = {
    "10000 nodes": repeated("n{n}: {{type: gain}}", 10_001),
    "100000 values": "a: {type: mix, gains: [" + "1, " * 200_000 + "]}",
    "over 1 MiB": "# " + "x" * 2**20,
    "aliases": "a: {type: gain, db: [&a0 [1, 1], "
    + repeated("&a{n} [*a{before}, *a{before}]", 28).replace("\n", ", ")
    + "]}",
    "over 1 GiB of state": repeated("n{n}: {{type: delay, time: 300s}}", 100),
    "16 million values": "a: {type: delay, time: 60 min}",
    "128 channels": "n0: {type: gain}\n"
    + repeated("n{n}: {{type: merge, from: [n{before}, n{before}]}}", 30),
    "not a sample rate": "a: {type: resample, rate: 1e9}",
    "filters would hold": "a: {type: resample, rate: 767999, quality: 256}",
    "frames would overlap": "a: {type: stft, window: 65536, hop: 1}\nb: {type: istft}",
}


@contextlib.contextmanager
def refused_cheaply(words):
    tracemalloc.start()
    try:
        with pytest.raises(hopline.HoplineError, match=words):
            yield
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("words", TOO_LARGE)
def test_a_graph_past_a_limit_is_refused_before_it_is_built(words, tmp_path):
    with refused_cheaply(words):
        load(tmp_path, TOO_LARGE[words]).plan()


def test_includes_that_multiply_are_refused(tmp_path):
    for level in range(12):
        graph_file(
            tmp_path,
            repeated(f"n{{n}}: {{{{type: graph, path: {level + 1}.yaml}}}}", 10),
            f"{level}.yaml",
        )
    graph_file(tmp_path, "last: {type: gain}", "12.yaml")
    with refused_cheaply("over 10000 nodes"):
        hopline.load(tmp_path / "0.yaml")


@pytest.mark.parametrize(
    ("words", "opening"),
    [
        ("not a sample rate", lambda graph: graph.open(10**9)),
        ("65 channels", lambda graph: graph.open(8000, 65)),
        ("Keep each side", lambda graph: hopline.load("upscale").open(30, size=(9000, 9))),
        ("Keep each side", lambda graph: hopline.load("upscale").open(30, size=(8000, 8000))),
        ("Give 1 to 65536", lambda graph: graph.open_pool(10**9, 8000)),
        ("Shorten `hop`", lambda graph: hopline.load("denoise", hop="10s").open(768000, 64)),
    ],
)
def test_a_stream_past_a_limit_is_refused_before_it_is_built(words, opening):
    graph = hopline.load("copy")
    with refused_cheaply(words):
        opening(graph)


def test_a_thousand_nodes_run(tmp_path):
    graph = load(
        tmp_path, repeated("g{n}: {{type: gain, db: 0.012}}\nd{n}: {{type: delay, steps: 1}}", 500)
    )
    x = noise(2000)
    assert_close(graph.process(x, 8000), np.pad(x, (500, 0))[:2000] * 10**0.3, 1e-3)


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_neither_yaml_nor_weights_can_run_code(tmp_path):
    mark = tmp_path / "ran"
    with pytest.raises(hopline.HoplineError, match="tags are not allowed"):
        load(tmp_path, f"a: !!python/object/apply:os.mkdir [{mark}]")
    torch.save({"weight": Planted(mark)}, tmp_path / "net.pt")
    for node in ("torch, module: 'torch.nn:PReLU', weights: net.pt", "flow, model: net.pt"):
        with pytest.raises(hopline.HoplineError):
            load(tmp_path, f"s: {{type: stft}}\na: {{type: {node}}}\ni: {{type: istft}}").plan(
                16000
            )
    assert not mark.exists()


@pytest.mark.parametrize("kind", ["file", "full", "planted"])
def test_a_cache_that_cannot_be_trusted_or_written_is_passed_by(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(folder := tmp_path / "cache"))
    assert cache.cached("key", lambda: b"first") == b"first" == cache.cached("key", lambda: b"")
    (entry,) = folder.iterdir()
    entry.unlink()
    if kind == "planted":
        entry.write_bytes(bytes(32) + pickle.dumps(Planted(tmp_path / "ran")))
        assert cache.cached("key", lambda: b"second") == b"second"
        return
    if kind == "file":
        folder.rmdir()
        folder.touch()
    else:
        entry.mkdir()  # which not even root can replace by a file
    with pytest.warns(hopline.HoplineWarning, match="every start compiles"):
        assert cache.cached("key", lambda: b"second") == b"second"


def test_new_weights_under_the_old_name_are_not_served_from_the_cache(tmp_path):
    from safetensors import safe_open

    original, outputs = shipped_models()["vad"], []
    with safe_open(original, "np") as file:
        header = file.metadata()
    for scale in (1, 0.5):
        weights = {name: (x * scale).astype(x.dtype) for name, x in load_file(original).items()}
        save_file(weights, tmp_path / "vad.safetensors", header)
        nodes = "p: {type: speech_probability, model: vad.safetensors}\nout: {type: features_out}"
        outputs.append(load(tmp_path, nodes).process(noise(4000), 16000))
    assert abs(outputs[0] - outputs[1]).max() > 1e-3


@pytest.mark.parametrize("changed", ["code or libraries", "CPU"])
def test_another_build_or_machine_compiles_afresh(changed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(folder := tmp_path / "cache"))

    def entries():
        load(tmp_path, "a: {type: gain}").process([0.5], 8000)
        return len([*folder.iterdir()])

    before = entries()
    assert entries() == before
    if changed == "CPU":
        other = dataclasses.replace(machine.host_target(), cpu="generic")
        monkeypatch.setattr(executor, "host_target", lambda: other)
    else:
        monkeypatch.setattr(cache, "code_digest", lambda: "other")
    assert entries() > before


def test_the_manual_names_every_node_that_runs_the_user_s_python():
    nodes = (ROOT / "docs/nodes.md").read_text().split("\n## ")
    running = [page.partition("\n")[0].strip("`") for page in nodes if "runs your Python" in page]
    trust = (ROOT / "docs/limits.md").read_text().partition("## Sizes")[0]
    assert running and all(f"`{name}`" in trust for name in running)


@pytest.mark.parametrize(
    ("nodes", "head", "words"),
    [
        ("a: {type: gain, db: -6,5}", "", "graph.yaml:4: the comma in -6,5"),
        ("a:\n  type: gain\n  db: -6,5", "", "a decimal point, not a comma"),
        ("a: {type: mix, from: [input, input], gains: [0,5, 0,5]}", "", "the comma in 0,5"),
        ("a: {type: resample, rate: '44,1 kHz'}", "", "could mean two things"),
        ("a: {type: gain; db: 3}", "", "commas, not semicolons"),
        ("a: {type: gain, Type: mix}", "", "'type' is set twice"),
        ("a: {type: gain}", "```\n", "Remove the ``` lines"),
        ("a: {type: gain}", "My first graph\n", "a title or a remark"),
    ],
)
def test_a_slip_of_typing_is_named(nodes, head, words, tmp_path):
    with pytest.raises(hopline.HoplineError, match=words):
        load(tmp_path, nodes, head)


def test_levels_and_frequencies_may_carry_their_units(tmp_path):
    nodes = "a: {{type: gain, db: {}}}\nb: {{type: eq, bands: [{{hz: {}, db: {}}}]}}"
    plain, typed = (
        load(tmp_path, nodes.format(*x)) for x in ((-6, 1500, 2), ("-6 dB", "1.5k", "2dB"))
    )
    assert np.array_equal(plain.process(noise(999), 8000), typed.process(noise(999), 8000))


@pytest.mark.parametrize(
    "parse", [units.seconds, units.sample_rate, units.frame_rate, units.bit_rate]
)
def test_any_text_is_a_quantity_or_a_value_error(parse):
    rng, read = np.random.default_rng(0), 0
    pieces = [*"0123456789" * 2, *".,/e-+ kµ\n\0٣", "ms", "s", "hz", "9" * 5000, "nan", "inf", "e9"]
    for _ in range(3000):
        with contextlib.suppress(ValueError):
            read += parse("".join(rng.choice(np.array(pieces, object), rng.integers(6)))) >= 0
    assert read > 10
