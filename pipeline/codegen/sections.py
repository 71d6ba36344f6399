"""Cuts a schedule into sections that can be timed, and says whose work each one is."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import NamedTuple

from hopline.codegen.expressions import Apply, Fold, parts
from hopline.codegen.loops import LoopNest, Schedule, Statement, nests_in
from hopline.program.functions import is_approximated
from hopline.program.sources import node_in

_SERIES_WORK = 20  # additions that cost about as much as a function such as exp


class Section(NamedTuple):
    """Statements that follow one another, and belong to the same nodes."""

    statements: tuple[Statement, ...]
    shares: dict[str, float]
    """By node. They add up to one, unless no node has any."""


def sections_of(schedule: Schedule) -> list[Section]:
    groups = itertools.groupby(schedule.body, _shares)
    return [Section(tuple(statements), shares) for shares, statements in groups]


def _shares(statement: Statement) -> dict[str, float]:
    """Each node's share of a statement. A fused loop cannot be timed in parts, so we count."""
    nests = list(nests_in([statement]))
    nodes = {node_in(source) for nest in nests for source in nest.sources} - {""}
    work = sum(map(operations, nests), Counter[str]()) if len(nodes) > 1 else Counter(nodes)
    del work[""]
    return {node: count / work.total() for node, count in work.items()}


def operations(nest: LoopNest) -> Counter[str]:
    """How many of the nest's operations belong to each node."""
    counts, fold = Counter[str](), nest.fold
    folded = set(parts(fold)) if fold else set()
    for part in parts(nest.expression):
        if isinstance(part, Apply | Fold):
            turns = math.prod(nest.extents if part in folded else nest.shape)
            is_series = isinstance(part, Apply) and is_approximated(part.function)
            counts[node_in(part.source)] += turns * (_SERIES_WORK if is_series else 1)
    return counts
