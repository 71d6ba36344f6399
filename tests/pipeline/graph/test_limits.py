"""What is too large is refused before it is built."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import hopline

from support.graphs import graph_file, load, noise, streamed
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


@pytest.mark.long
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


def assert_a_chain_runs(folder, pairs):
    pair = "g{n}: {{type: gain, db: 0.012}}\nd{n}: {{type: delay, steps: 1}}"
    graph, x = load(folder, repeated(pair, pairs)), noise(2000)
    wanted = np.pad(x, (pairs, 0))[:2000] * 10 ** (pairs * 0.012 / 20)
    assert_close(streamed(graph, x, 8000), wanted, 1e-3)
    return graph


def test_a_chain_that_is_too_long_for_one_region_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("hopline.plan.fusion._MOST_FUSED", 4)
    regions = assert_a_chain_runs(tmp_path, pairs=3).plan(8000)["regions"]
    assert [len(region["nodes"]) for region in regions] == [4, 2]


@pytest.mark.long
def test_a_thousand_nodes_run(tmp_path):
    assert_a_chain_runs(tmp_path, pairs=500)
