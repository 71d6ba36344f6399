"""Attention, whose scores have two time axes: one of queries and one of keys.

No hop can hold all the scores. So we only note each operation on them, until the softmax shows,
by its masks, the band of keys that a query can see. The operations are then applied to one hop's
queries against those keys.

`rule` takes each such call, and `scores` notes it. `masks` tells which calls hide keys, `search`
probes until those repeat, and `band` is the block that results, with its cache. `max_context` and
`sinks` bound attention that has no bound of its own. `relative` is for Transformer-XL's scores.
"""

from hopline.compiler.attention.relative import Unshifted, takes_table
from hopline.compiler.attention.rule import involves_scores, lower
from hopline.compiler.attention.scores import AttentionScores, grid

__all__ = ["AttentionScores", "Unshifted", "grid", "involves_scores", "lower", "takes_table"]
