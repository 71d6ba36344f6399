"""What a graph takes from the compile cache, and what it checks again."""

import logging
import subprocess
import sys

import pytest

import hopline
from hopline import cache
from hopline.engine.engine import Engine
from hopline.runtime import replay
from hopline.runtime.replay import Expected

from support.graphs import graph_file, load, noise
from support.streams import assert_close


def test_programs_that_were_cached_under_other_live_values_pass_their_check(tmp_path):
    """Live values are no part of the cache's key, and each hop has a program of its own."""
    path = graph_file(tmp_path, "cached: {type: compressor}")

    def plan(threshold):
        return hopline.load(path, **{"cached.threshold": threshold}).plan_at(8000, 1, "auto")

    Engine(plan(-60))
    Engine(plan(-40), whole_files=True)
    Engine(plan(-20), slots=2, whole_files=True)


def test_after_a_near_tie_a_cached_program_is_compared_at_this_start_s_values(
    tmp_path, monkeypatch
):
    path = graph_file(tmp_path, "tied: {type: gain}")
    hopline.load(path, **{"tied.db": -20}).plan(8000)
    monkeypatch.setattr(Expected, "mismatch", lambda *_: "differs")
    with hopline.load(path).open(8000) as stream:
        assert_close(stream.push(x := noise(99)), x)


def test_a_backend_is_checked_again_after_an_upgrade_that_leaves_the_program_the_same(
    tmp_path, monkeypatch
):
    path, checks = graph_file(tmp_path, "upgraded: {type: gain}"), []
    monkeypatch.setattr(replay, "mismatch", lambda *_: checks.append(cache.code_digest()))
    for release in ("old", "old", "new"):
        monkeypatch.setattr(cache, "code_digest", lambda name=release: f"{tmp_path} {name}")
        Engine(hopline.load(path).plan_at(8000, 1, "auto"))
    assert checks == [f"{tmp_path} old", f"{tmp_path} new"]


FRAMED = "s: {type: stft, window: 64, hop: 32}\ni: {type: istft}"
CACHED_START = """
import sys, hopline
from hopline.runtime.replay import Expected

replays, mismatch = [], Expected.mismatch
Expected.mismatch = lambda *given: replays.append(mismatch(*given)) or replays[-1]
graph = hopline.load(sys.argv[1])
made = graph.process([0.5], 8000).round(3)
graph.open_pool(3, 8000, realtime=False)
print(made, replays, "torch" in sys.modules)
"""


@pytest.mark.long
def test_a_cached_graph_starts_without_torch_and_is_checked_once_on_a_new_executor(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    hopline.load(path := graph_file(tmp_path, FRAMED)).process([0.5], 8000)
    command = [sys.executable, "-c", CACHED_START, path]
    printed = [subprocess.check_output(command, text=True) for _ in range(2)]
    assert printed == ["[0.5] [''] False\n", "[0.5] [] False\n"]


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(logging.getLogger("hopline"), "propagate", True)
    caplog.set_level(logging.INFO, "hopline")

    def start_compiles():
        caplog.clear()
        assert_close(load(tmp_path, FRAMED).process([0.5], 8000), [0.5])
        return "Compiling s, i" in caplog.text

    assert [start_compiles(), start_compiles()] == [True, False]
    for entry in (tmp_path / "cache").iterdir():
        damaged = entry.read_bytes()[:-9] + bytes(9)
        entry.unlink()  # this process may have the file mapped
        entry.write_bytes(damaged)
    assert [start_compiles(), start_compiles()] == [True, False]


def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("HOPLINE_CACHE", str(shared))
    with pytest.warns(hopline.HoplineWarning, match="other users"):
        assert_close(load(tmp_path, "a: {type: gain}").process([0.5], 8000), [0.5])
    assert not list(shared.iterdir())
