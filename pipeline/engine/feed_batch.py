"""Puts to and takes from many feeds of one engine at once, with little Python for each.

The results are those of `Feed.put`, `Engine.run` and `Feed.take`, which serve whatever does not
suit a block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hopline.engine.engine import Engine
from hopline.engine.feed import CheckedChunks, Feed, is_one_region
from hopline.graph.definition import Edge
from hopline.program.value import FLOAT, Array
from hopline.runtime.guard import LOUDEST, peak_bound
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK, Block

# A row over this many times the mean length is taken alone, or the whole block would be that wide.
_MOST_UNEVEN = 4


def push_array(
    engine: Engine, feeds: Sequence[Feed], chunks: Array | Sequence[Any]
) -> list[Array] | None:
    """Each feed's output for its row of (feeds, channels, steps), in a graph from audio to audio.

    The rows may come as a list. One channel may come as (feeds, steps), and a single channel then
    goes out flat too. Returns None, and changes nothing, unless `can_put` holds.
    """
    specs = [*engine.plan.inputs.values(), *engine.output_specs.values()]
    if [spec.kind for spec in specs] != ["audio", "audio"]:
        return None
    if type(chunks) is not np.ndarray:
        forms = {type(x) is np.ndarray and x.dtype == FLOAT and x.shape for x in chunks}
        if len(forms) != 1 or not all(forms):
            return None
        chunks = np.array(chunks)
    rows = chunks[:, None] if chunks.ndim == 2 else chunks
    with engine.lock:
        if not can_put(engine, feeds, rows):
            return None
        made = _push_rows(engine, feeds, rows)
    return [x[0] for x in made] if chunks.ndim == 2 and specs[1].channels == 1 else made


def _push_rows(engine: Engine, feeds: Sequence[Feed], rows: Array) -> list[Array]:
    """Steady feeds that bring exactly a hop go past the queues, if the graph is one region."""
    stage = engine.regions[0] if is_one_region(engine) else None
    if not stage or rows.shape[1:] != stage.runner.fast_path.hop_shape:
        return _through_queues(engine, feeds, rows)
    runner, hop = stage.runner, rows.shape[-1]
    claims = [feed.claim_hop(runner, hop) for feed in feeds]
    if not (states := [state for state in claims if state]):
        return _through_queues(engine, feeds, rows)
    if len(states) == len(feeds):
        return list(runner.fast_path.push_hops(states, rows))
    is_claimed = np.array([state is not None for state in claims])
    past = iter(runner.fast_path.push_hops(states, rows[is_claimed]))
    others = [feed for feed, state in zip(feeds, claims, strict=True) if not state]
    through = iter(_through_queues(engine, others, rows[~is_claimed]))
    return [next(past if state else through) for state in claims]


def can_put(engine: Engine, feeds: Sequence[Feed], rows: Array) -> bool:
    """Whether every feed would take its row just as it is, at the graph's only input."""
    spec, *others = engine.plan.inputs.values()
    if others or spec.kind != "audio" or rows.dtype != FLOAT or rows.shape[1:-1] != spec.shape:
        return False
    # For a small array the bound is a loose one, and only the true peak may turn it away.
    if not rows.size or not (peak_bound(rows) <= LOUDEST or abs(rows).max() <= LOUDEST):
        return False
    return all(feed.status == "open" and feed.engine is engine for feed in feeds)


def put_array(engine: Engine, feeds: Sequence[Feed], rows: Array) -> None:
    """Queue a row for each feed. `can_put` must hold."""
    (name,), steps = engine.plan.inputs, rows.shape[-1]
    with engine.lock:
        if len(feeds) < FEWEST_IN_BLOCK or not engine.takes_blocks(edge := Edge(name, "out")):
            for feed, row in zip(feeds, rows, strict=True):
                feed.put_checked(CheckedChunks({name: row}, bad_values=0))
            return
        slots = np.array([feed.slot for feed in feeds])
        engine.put_block(edge, Block(slots, rows, np.full(len(feeds), steps)))
        for feed in feeds:
            feed.queued[name] += steps


def _through_queues(engine: Engine, feeds: Sequence[Feed], rows: Array) -> list[Array]:
    (made,) = engine.output_specs
    put_array(engine, feeds, rows)
    engine.run()
    return [
        feed.take()[made] if steps is None else steps
        for feed, steps in zip(feeds, _take_block(engine, feeds, made), strict=True)
    ]


def take_all(engine: Engine, feeds: Sequence[Feed]) -> list[dict[str, Array]]:
    """What `take` gives for each of these open feeds."""
    name, *others = engine.output_specs
    if others or len(feeds) < FEWEST_IN_BLOCK or any(feed.engine is not engine for feed in feeds):
        return [feed.take() for feed in feeds]
    with engine.lock:
        return [
            feed.take() if steps is None else {name: steps}
            for feed, steps in zip(feeds, _take_block(engine, feeds, name), strict=True)
        ]


def _take_block(engine: Engine, feeds: Sequence[Feed], output: str) -> list[Array | None]:
    """The steps that each feed has ready at this output, or None where it must take its own."""
    bank = engine.output_banks[output]
    if len(feeds) < FEWEST_IN_BLOCK or not bank.takes_blocks or engine.plan.takes_text:
        return [None] * len(feeds)
    slots = np.array([feed.slot for feed in feeds])
    queued = {name: np.array([feed.queued[name] for feed in feeds]) for name in engine.plan.inputs}
    lengths = np.max(engine.plan.lengths_by_input(output, queued), 0)
    owed = lengths - np.array([feed.taken[output] for feed in feeds])
    counts = np.minimum(owed, bank.sizes[slots])
    is_apart = np.array([feed.constant for feed in feeds])
    is_apart |= counts * np.count_nonzero(counts) > _MOST_UNEVEN * counts.sum()
    counts[is_apart] = 0
    width = int(counts.max())
    taken: list[Any] = list(bank.peek(slots, width))
    bank.drop(slots, counts)
    for feed, count in zip(feeds, counts.tolist(), strict=True):
        feed.taken[output] += count
    for row in np.flatnonzero((counts < width) | is_apart).tolist():
        # A slice would keep the rest of its row within the caller's reach, and not be contiguous.
        taken[row] = None if is_apart[row] else taken[row][..., : counts[row]].copy()
    return taken
