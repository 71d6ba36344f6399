"""Takes ever longer probes, until attention's masks repeat and so show which keys count."""

from __future__ import annotations

import bisect
import math

from hopline.compiler.attention import masks
from hopline.compiler.attention.band import Pattern, find_pattern, whole_pattern
from hopline.compiler.attention.scores import AttentionScores
from hopline.compiler.operation import Operation
from hopline.compiler.options import Options
from hopline.compiler.refusal import Refusal
from hopline.compiler.rounding import round_up
from hopline.compiler.tracing.far_probes import Growth
from hopline.compiler.tracing.probes import ModelFailed

_LONGEST_SEARCH = 2048  # frames to probe for a window that the shorter probes did not reach
_FIRST_SEARCH = 512  # a trace costs the same at any length, so we try a long one at once
_ROWS_TO_SPARE = 8  # beyond a window, to show that it repeats
LIMIT_CONTEXT = "Pass max_context= to keep that many steps, and sinks= to keep the first few too."


def bounded_pattern(op: Operation, scores: AttentionScores) -> Pattern | None:
    """Which keys a query sees.

    None if queries see too far into the past, so that `max_context` has to bound them.
    """
    probes, options = op.lowering.probes, op.options
    if not scores.masks:
        raise _sees_the_end(options)
    while True:
        units = probes.far if probes.far and probes.far_has_masks else probes.longest
        allowed = masks.open_pairs(scores.masks, units)
        grids = [read(units) for read in scores.grids]
        pattern = find_pattern(allowed, grids, units, options.sinks)
        wanted = _next_length(op, scores, pattern)
        if wanted is None or not _probed_further(op, wanted):
            break
    if pattern.sees_end:
        raise _sees_the_end(options)
    if pattern.is_bounded:
        # `max_context` also cuts a window that is longer than it. Otherwise the result would
        # depend on whether the probes happened to be long enough to find that window.
        if pattern.behind >= (options.max_context or math.inf) and not op.keeps_version_1():
            return None
    elif not options.longest:
        if pattern.sees_start and not scores.is_limited:
            return None
        raise _never_repeats(options, scores, len(allowed))
    if scores.normalised:
        masks.refuse_leaks(scores.masks, units, scores.masked_by_signal)
    if options.longest and not pattern.is_bounded:
        return whole_pattern(allowed, grids, units, options.longest)
    return pattern


def _next_length(op: Operation, scores: AttentionScores, pattern: Pattern) -> int | None:
    """The length to probe at after the one that showed this pattern. None ends the search."""
    probes, options = op.lowering.probes, op.options
    units, frames = pattern.units, len(pattern.allowed)
    if pattern.is_bounded or probes.far:
        return None
    if options.longest and not pattern.sees_end:
        return units * options.longest // frames
    context = 0 if pattern.sees_end else _cache_size(options)
    most_frames = context or _LONGEST_SEARCH
    if not pattern.sees_start:
        most_frames *= 4  # there is a window, and it must repeat a few times to show its period
    is_told_how_far = options.probe_steps and not scores.is_limited
    if is_told_how_far or frames > most_frames:
        return None
    if frames <= context:
        return units * (context * 9 // 8 + _ROWS_TO_SPARE) // frames
    affordable = Growth(probes).longest_with_masks()
    return max(min(units * _FIRST_SEARCH // frames, affordable), 2 * units)


def _probed_further(op: Operation, wanted: int) -> bool:
    """At this length, or as near to it as the model goes. False if that gains nothing."""
    probes = op.lowering.probes
    wanted = round_up(wanted, probes.quantum)
    for limit in op.clock.limits:  # each is a table of positions
        lengths = range(wanted + 1)
        wanted = bisect.bisect_right(lengths, limit.steps, key=limit.length) - 1
    while True:
        if wanted >= probes.fails_from:
            wanted = int(probes.longest + probes.fails_from) // 2
        wanted -= wanted % probes.quantum
        if wanted <= probes.longest:
            return False
        try:
            probes.probe_more(wanted)
        except ModelFailed:
            probes.fails_from = wanted
        else:
            return True


def _cache_size(options: Options) -> int:
    """The keys that the user has asked to keep. 0 without `max_context`."""
    return options.max_context + options.sinks if options.max_context else 0


def _sees_the_end(options: Options) -> Refusal:
    reason = "lets each step attend to the end of the signal"
    if options.longest:  # a generator has no later tokens to wait for
        return Refusal(reason, "Mask it to be causal.")
    return Refusal(
        reason, "Mask it to a window or to chunks, or run the model in a `windowed` node."
    )


def _never_repeats(options: Options, scores: AttentionScores, frames: int) -> Refusal:
    """`frames` are those of the longest probe that the search could take."""
    if scores.is_limited and frames < _cache_size(options) + _ROWS_TO_SPARE:
        most = frames - options.sinks - _ROWS_TO_SPARE
        reason = f"can keep at most {most} steps, since the model fails on much more than that"
        return Refusal(reason, LIMIT_CONTEXT)
    return Refusal("has a mask or bias that does not repeat along time")
