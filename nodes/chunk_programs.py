"""The compiled forms of `vad`, `gate` and `align_polarity`. The tests hold each to its node."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from hopline.graph.chunk_program import ChunkBuilder, ChunkProgram
from hopline.program import ops
from hopline.program.value import BOOL, DOUBLE, INT, Value, cast, constant, reshape

_WINDOW = 128  # samples. A step costs its whole window, however little of that has come


def vad_program(lead: int, pause: int, goes_on_at: float) -> ChunkProgram:
    """Port `active`, a frame at a time. `lead` and `pause` count frames."""
    chunk = ChunkBuilder((1, 1))
    chance, threshold = reshape(chunk.windows[0], ()), reshape(chunk.live("threshold"), ())
    position, run, heard_until, given = map(chunk.state, ("position", "run", "heard", "given"))
    is_active = chunk.state("active", BOOL)

    follows_speech = (position > 0) & heard_until.map("eq", position)
    is_speech = chance > ((run > 0) | follows_speech).where(threshold * goes_on_at, threshold)
    next_run = is_speech.where(run + 1, 0)
    has_begun = is_active | (next_run >= lead)
    is_heard = has_begun & ((next_run >= lead) | (is_speech & follows_speech))
    after_frame = {
        position: position + 1,
        run: next_run,
        heard_until: is_heard.where(position + 1, heard_until),
        is_active: is_heard | (has_begun & (position + 1 - next_run - heard_until < pause)),
    }
    has_frame = position < chunk.received[0]
    new = {old: has_frame.where(after, old) for old, after in after_frame.items()}

    # The output is `lead` frames behind. At the end, the last decision stands for those.
    due = (chunk.has_ended & ~has_frame).where(position, new[position] - lead)
    made = cast(given < due, INT)
    active = reshape(new[is_active].float(), (1, 1))
    return chunk.build({"active": active}, made, [new[position]], new | {given: given + made})


def gate_program(channels: int, frames_a_sample: Fraction, fade: int, floor: float) -> ChunkProgram:
    """`fade` counts the samples of the moving average, and `floor` is the gain while closed."""
    up, down = frames_a_sample.as_integer_ratio()
    frames = math.ceil((_WINDOW + fade) * frames_a_sample) + 1
    chunk = ChunkBuilder((channels, _WINDOW), (1, frames))
    (audio, active), position = chunk.windows, chunk.state("position")

    def first_sample_of(frame: Value) -> Value:
        return (frame * down + (up - 1)).map("quotient", up)

    def oldest_frame_for(sample: Value) -> Value:
        return ((sample - (fade - 1)).map("max", 0) * up).map("quotient", down)

    # Each frame counts for as many of the last `fade` samples as it covers.
    numbers = oldest_frame_for(position) + constant(np.arange(frames)[:, None])
    starts, ends = ((first_sample_of(x) - position).float() for x in (numbers, numbers + 1))
    until = constant(np.arange(1.0, _WINDOW + 1))
    covered = (ends.map("min", until) - starts.map("max", until - fade)).map("max", 0)
    openness = ops.reduce("sum", covered * reshape(active, (frames, 1)), [0]) / fade

    samples, decided = chunk.received[0], first_sample_of(chunk.received[1])
    reached = chunk.has_ended.where(samples, samples.map("min", decided))
    reached = reached.map("min", position + _WINDOW)
    return chunk.build(
        {"out": audio * (openness * (1 - floor) + floor)},
        reached - position,
        [reached, oldest_frame_for(reached)],
        {position: reached},
    )


def polarity_program(channels: int, block: int, decay: float, related: float) -> ChunkProgram:
    """Signs are chosen after each `block` of samples, when the covariance is scaled by `decay`."""
    chunk, column, square = ChunkBuilder((channels, _WINDOW)), (channels, 1), (channels, channels)
    (window,), position, filled = chunk.windows, chunk.state("position"), chunk.state("filled")
    origins, sums, shifts = (chunk.state(x, DOUBLE, column) for x in ("origins", "sums", "shifts"))
    products, covariance = (chunk.state(x, DOUBLE, square) for x in ("products", "covariance"))
    is_inverted = chunk.state("inverted", BOOL, column)
    signs = is_inverted.where(-1.0, 1.0)

    # A step stops at the block's end. Sums are taken from the block's first sample, so that a
    # channel with only an offset has no variance at all.
    count = (chunk.received[0] - position).map("min", block - filled).map("min", _WINDOW)
    new_origins = (filled > 0).where(origins, cast(ops.narrow(window, 1, 0, 1), DOUBLE))
    sound = (constant(np.arange(_WINDOW)) < count).where(window - new_origins, 0.0)
    new_sums = sums + ops.reduce("sum", sound, [1])
    new_products = products + ops.matmul(sound, ops.transpose(sound, [1, 0]))
    is_full = (filled + count).map("eq", block)

    def outer(x: Value) -> Value:
        return x * reshape(x, (1, channels))

    new_covariance = covariance * decay + new_products - outer(new_sums) / block
    is_diagonal = constant(np.eye(channels, dtype=bool))
    levels = ops.reduce("sum", is_diagonal.where(new_covariance, 0.0), [1]).map("max", 0).sqrt()
    is_related = ~is_diagonal & (new_covariance.map("abs") > outer(levels) * related)
    shared, new_signs = is_related.where(new_covariance, 0.0), signs
    for channel in reversed(range(channels)):
        vote = ops.matmul(ops.narrow(shared, 0, channel, 1), new_signs)
        flips = is_full & ops.narrow(is_diagonal, 1, channel, 1) & (new_signs * vote < 0)
        new_signs = flips.where(-new_signs, new_signs)

    updates = {
        position: position + count,
        filled: is_full.where(0, filled + count),
        origins: new_origins,
        sums: is_full.where(0.0, new_sums),
        products: is_full.where(0.0, new_products),
        covariance: is_full.where(new_covariance, covariance),
        shifts: shifts + (signs - new_signs) * (new_origins + new_sums / block),
        is_inverted: new_signs < 0,
    }
    return chunk.build({"out": window * signs + shifts.float()}, count, [position + count], updates)
