import hopline
from hopline import cache
from hopline.engine.engine import Engine
from hopline.runtime import replay
from hopline.runtime.replay import Expected

from support.graphs import graph_file, noise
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
