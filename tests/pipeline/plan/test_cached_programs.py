import hopline
from hopline.engine.engine import Engine

from support.graphs import graph_file


def test_programs_that_were_cached_under_other_live_values_pass_their_check(tmp_path):
    """Live values are no part of the cache's key, and each hop has a program of its own."""
    path = graph_file(tmp_path, "cached: {type: compressor}")

    def plan(threshold):
        return hopline.load(path, **{"cached.threshold": threshold}).plan_at(8000, 1, "auto")

    Engine(plan(-60))
    Engine(plan(-40), whole_files=True)
    Engine(plan(-20), slots=2, whole_files=True)
