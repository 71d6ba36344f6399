"""Operations along one axis, which may or may not be time. The rules are built from these."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hopline.compiler.clock import Time
from hopline.compiler.refusal import Refusal
from hopline.compiler.rounding import ceil_div
from hopline.compiler.signal import Signal, align
from hopline.program import ops
from hopline.program.length import Length
from hopline.program.program import MIRROR
from hopline.program.value import Value, constant, reshape


def _require_no_window(time: Time) -> None:
    """Each window of a sliding-window model has its own edges, so windows cannot share padding.

    The user never sees this refusal: it makes the rule run again, on one whole window.
    """
    if time.clock.window:
        raise Refusal("pads each window in time")


def crop(x: Signal, axis: int, start: int, drop: int = 0) -> Signal:
    """Leave out `start` steps at the beginning and `drop` at the end."""
    if not (time := x.time_along(axis)):
        kept = ops.narrow(x.value, axis, start, x.shape[axis] - start - drop)
        return x.rearranged(kept, x.axis or 0)
    # Along time, nothing is computed. The same values only count as earlier positions.
    length = time.length.then(offset=-start - drop)
    blank = max(time.blank - start, 0)
    return Signal(x.value, time.but(delay=time.delay + start, length=length, blank=blank))


def narrow(x: Signal, axis: int, start: int, count: int) -> Signal:
    """Along an axis that is not time."""
    return crop(x, axis, start, x.shape[axis] - start - count)


def with_length(x: Signal, length: Length) -> Signal:
    assert x.time is not None
    return Signal(x.value, x.time.but(length=length))


def filled_outside(x: Signal, fill: float, before: bool = True, after: bool = True) -> Signal:
    """Sets the positions before the signal's start and after its end, which may hold anything.

    Offline, each layer pads its own input, so each must see the padding's value there.
    """
    assert x.time is not None
    x = x.delayed(x.time.least_delay_to_see_end) if after else x
    time, value = x.time, x.value
    assert time is not None
    masks = [time.positions() < time.end] if after else []
    # With no delay and no preroll, the positions before the start are only state, which is zeros.
    if before and (time.delay > 0 or time.clock.preroll or fill):
        masks.append(time.positions() >= 0)
    if masks:
        inside = masks[0] & masks[1] if len(masks) == 2 else masks[0]
        value = x.along_time(inside).where(value, constant(fill, value.dtype))
    return Signal(value, time)


def pad(x: Signal, axis: int, before: int, after: int, fill: float = 0) -> Signal:
    """Negative amounts crop."""
    if before < 0 or after < 0:
        x = crop(padding_filled(x), axis, max(-before, 0), max(-after, 0))
        before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return x
    if not (time := x.time_along(axis)):
        padded = ops.pad(x.value, axis, before, after, fill)
        return x.like(padded) if fill else x.rearranged(padded, x.axis or 0)
    _require_no_window(time)
    x = filled_outside(padding_filled(x), fill, before > 0, after > 0)
    return _shifted(x, before, after, blank=0 if fill else before + time.blank)


def _shifted(x: Signal, before: int, after: int, **changes: int) -> Signal:
    """The same values, as a signal that starts `before` steps earlier and ends `after` later."""
    assert x.time is not None
    length = x.time.length.then(offset=before + after)
    return Signal(x.value, x.time.but(delay=x.time.delay - before, length=length, **changes))


def replicate(x: Signal, axis: int, before: int, after: int) -> Signal:
    """Pads with copies of the edges. In time, `frames` fills in those at the start later."""
    if not (time := x.time_along(axis)):
        index = np.arange(-before, x.shape[axis] + after)
        return x.like(ops.take(x.value, constant(index), axis))
    _require_no_window(time)
    x = crop(padding_filled(x), axis, max(-before, 0), max(-after, 0))
    before, after = max(before, 0), max(after, 0)
    x = x.like(x.value)  # zeros at its start are copied too, so they are no longer blank
    if after:
        x = hold_last(x)
    return _shifted(x, before, after, blank=before, replicated=before)


def hold_last(x: Signal) -> Signal:
    """Every step after its end repeats the last one."""
    assert x.time is not None
    x = x.delayed(x.time.least_delay_to_see_end)
    time = x.time
    assert time is not None
    positions = time.positions()
    held = time.clock.state(ops.resized(x.shape, time.axis, 1), x.value.dtype)
    first = ops.narrow(positions, 0, 0, 1)
    last = (first < time.end).where(ops.take(x.value, time.end - 1 - first, time.axis), held)
    time.clock.updates[held] = last
    return x.like(x.along_time(positions < time.end).where(x.value, last))


def reflect(
    x: Signal, before: int, after: int, mirrors_edge: bool, start_with_zeros: bool
) -> Signal:
    """Along time. The mirror image at the start is filled in by whatever reads it: see `frames`.

    `start_with_zeros` is for a stream that goes on from saved state. It is past its start, so it
    needs neither that image nor the wait for it.
    """
    assert x.time is not None
    _require_no_window(x.time)
    if before < 0 or after < 0:
        raise Refusal(
            "reflects one end of the signal and trims the other", "Trim in a second step."
        )
    x = _mirror_end(padding_filled(x), after, mirrors_edge) if after else padding_filled(x)
    assert x.time is not None
    if start_with_zeros:
        blank = before + x.time.blank
        return _shifted(filled_outside(x, 0, before > 0, False), before, after, blank=blank)
    if not after and x.time.delay >= x.time.least_delay_to_see_end:
        # torch refuses a signal that is shorter than its padding. Codecs extend it with zeros.
        x = filled_outside(x, 0, before=False)
    return _shifted(x, before, after, blank=before, mirrored=before, mirrors_edge=mirrors_edge)


def _mirror_end(x: Signal, count: int, mirrors_edge: bool) -> Signal:
    """The `count` steps after its end become the reflection of those before."""
    assert x.time is not None
    x = x.delayed(x.time.least_delay_to_see_end)
    time = x.time
    assert time is not None
    back, positions = 2 * count, time.positions()
    recent = ops.history(x.value, time.axis, back, time.clock.state_name(MIRROR))
    first = ops.narrow(time.positions(back), 0, 0, 1)
    sources = 2 * (time.end - 1) + int(mirrors_edge) - positions - first
    image = ops.take(recent, sources, time.axis)
    return Signal(x.along_time(positions < time.end).where(x.value, image), time)


def padding_filled(x: Signal) -> Signal:
    """With the padding at its start filled in, which means waiting for the steps that it copies."""
    if not x.time or not (x.time.replicated or x.time.mirrored):
        return x
    value, time = frames(x, x.time.axis, x.time.replicated + 1, 1)
    assert time is not None
    return Signal(ops.narrow(value, time.axis, 0, time.steps), time.but(length=x.time.length))


def padding_filled_unless_mirrored(x: Signal) -> Signal:
    """torch.stft reshapes between mirroring and framing. To fill in the image there adds delay."""
    return x if x.time and x.time.mirrored else padding_filled(x)


def frames(x: Signal, axis: int, span: int, stride: int) -> tuple[Value, Time | None]:
    """For windows of `span` steps, `stride` apart: the steps that this hop's windows read.

    It also gives the time of a result that has one step for each window. Replicated or mirrored
    padding is filled in here, since a window already waits for the steps that it copies.
    """
    if x.time and (x.time.replicated >= span or x.axis != axis):
        x = padding_filled(x)
    if not (time := x.time_along(axis)):
        return x.value, x.like(x.value).time
    time.require_multiple_of(stride)
    # The first window must also wait for the last step that its mirrored padding copies.
    reach = max(span, 2 * time.mirrored + 1)
    delay = ceil_div(time.delay + reach - stride, stride)
    back = delay * stride - time.delay
    count = time.steps - stride + span
    value = x.span(back, count + reach - span)
    if time.mirrored:
        positions = ops.narrow(time.positions(back), 0, 0, count)
        sources = 2 * time.mirrored - time.mirrors_edge - positions - ops.narrow(positions, 0, 0, 1)
        image = ops.take(value, sources, axis)
        value = ops.narrow(value, axis, 0, count)
        value = x.along_time(positions < time.mirrored).where(image, value)
    if time.replicated:
        positions = ops.narrow(time.positions(back), 0, 0, count)
        edge = ops.take(value, time.replicated - ops.narrow(positions, 0, 0, 1), axis)
        value = x.along_time(positions < time.replicated).where(edge, value)
    length = time.length.then(1, stride - span, stride)
    return value, Time(time.clock, axis, time.rate / stride, delay, length)


def unfold(x: Signal, axis: int, size: int, stride: int, dilation: int = 1) -> Signal:
    """As `Tensor.unfold`: windows along `axis`, with their steps on a new last axis."""
    value, time = frames(x, axis, (size - 1) * dilation + 1, stride)
    return Signal(ops.windows(value, axis, size, stride, dilation), time)


def decimate(x: Signal, axis: int, stride: int) -> Signal:
    """Keeps one step in every `stride`."""
    if stride == 1:
        return x
    value, time = frames(x, axis, 1, stride)
    return Signal(ops.narrow(value, axis, 0, ceil_div(value.shape[axis], stride), stride), time)


def whole_window(x: Signal) -> Signal:
    """For a sliding-window model: all the steps of this hop's window, as a static signal."""
    if not (time := x.time):
        return x
    window, hop = time.clock.window or 0, time.clock.hop
    back = ceil_div(window - hop, hop) * time.steps - time.delay
    return Signal(x.span(back, time.length(window)))


def concat(signals: Sequence[Signal], axis: int) -> Signal:
    """Along an axis that is not time."""
    values, time = align(signals)
    return Signal(ops.concat(values, axis), time)


def overlap_add(x: Signal, axis: int, stride: int) -> Signal:
    """Frames along `axis`, their steps on the next axis, added `stride` apart into one axis."""
    size = x.shape[axis + 1]
    count = ceil_div(size, stride)
    x = pad(x, axis + 1, 0, count * stride - size)
    x = pad(x, axis, count - 1, count - 1)
    parts = [
        crop(narrow(x, axis + 1, index * stride, stride), axis, count - 1 - index, index)
        for index in range(count)
    ]
    return crop(sum(parts[1:], parts[0]).merge_axes(axis), axis, 0, count * stride - size)


def recur(step: ops.Turn, start: Sequence[Value], xs: Sequence[Signal]) -> list[Signal]:
    """Run `state, ys = step(state, frames)` along axis 0, which is time for every signal."""
    latest = max(x.time.delay for x in xs if x.time)
    time = next(x.time_along(0) for x in xs if x.time)
    assert time is not None
    if time.clock.window:
        raise Refusal("starts afresh in each window")
    time = time.but(delay=latest, blank=0)
    # A Program's state starts as zeros. Where the recurrence starts from something else, or runs on
    # positions before the signal's start, its state is set again at position 0.
    restart = [
        bool(latest or time.clock.preroll or not first.is_constant or first.array.any())
        for first in start
    ]

    def turn(state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        state = [
            inputs[-1].where(first, current) if needed else current
            for first, current, needed in zip(start, state, restart, strict=True)
        ]
        return step(state, inputs[: len(xs)])

    kept = [time.clock.state(first.shape, first.dtype) for first in start]
    inputs = [x.delayed(latest).value for x in xs]
    if any(restart):
        inputs.append(time.positions() <= 0)
    last, ys = ops.scan(turn, kept, inputs)
    for old, new in zip(kept, last, strict=True):
        time.clock.updates[old] = reshape(new, old.shape)
    return [Signal(y, time) for y in ys]
