"""Finds `irfft(rfft(x, n) * rfft(taps, n), n)` along time, and makes it one call: a filter.

Within a frame the transforms stream as they are, and cost less than the filter would. So this
spelling, unlike those in `tracing/spellings`, needs all the probes to show which axis is time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hopline.compiler.rules.fourier import FilterLayout, Move, normalisation
from hopline.compiler.rules.shape import swapped
from hopline.compiler.tracing.calls import Call, Ref
from hopline.compiler.tracing.probes import ProbedCall
from hopline.compiler.tracing.spellings import respelled
from hopline.compiler.tracing.spellings.sources import COPIES, RESHAPES
from hopline.program.operations import resized

_INVERSES = ("fft_irfft", "fft_ifft")
_AFTER_INVERSE = (*COPIES, "to", "real", "slice")
_MOVES = (*RESHAPES, *COPIES, "to", "permute", "transpose")
_CONJUGATES = ("_conj", "_conj_physical")


@dataclass(frozen=True)
class _Spectrum:
    """One factor of the product, in terms of the tensor that was transformed."""

    source: Ref
    axis: int  # of the source
    moves: tuple[Move, ...]  # from the transform to the product
    from_end: int  # where the bins lie after those, as a negative axis
    size: int  # of the transform
    start: int  # how many zeros were put before the source
    steps: int  # how many of its steps went in
    gain: float
    is_conjugate: bool


def with_filters(calls: list[ProbedCall]) -> list[ProbedCall]:
    return [_as_filter(call) or call for call in calls]


def _as_filter(probed: ProbedCall) -> ProbedCall | None:
    if probed.name not in (*_INVERSES, *_AFTER_INVERSE) or not _inverse(probed.first):
        return None
    for side in ("self", "other"):
        calls: dict[int, Call] = {}
        taps = None
        for units, call in probed.by_length.items():
            if not (found := _filter_call(call, side, taps)):
                break
            calls[units], taps = found[0], taps or found[1]
        else:
            if _filters_time(ProbedCall(calls)):
                return ProbedCall(calls)
    return None


def _filters_time(call: ProbedCall) -> bool:
    signal, taps, layout = (call.args[name] for name in ("self", "taps", "layout"))
    if not isinstance(layout, FilterLayout) or taps.growing:
        return False
    return bool(signal.first.from_data and signal.growing == [layout.signal_axis])


def _inverse(call: Call) -> tuple[Call, range] | None:
    """The inverse transform that this call is, or trims, and which of its real steps are kept."""
    later = []
    while call.name in _AFTER_INVERSE and (earlier := call.args["self"].call):
        later.append(call)
        call = earlier
    if call.name not in _INVERSES or (later or [call])[0].outputs[0].dtype.is_complex:
        return None
    shape = call.outputs[0].shape
    axis = call.args["dim"] % len(shape)
    kept = range(shape[axis])
    for trim in (each for each in reversed(later) if each.name == "slice"):
        if trim.args["dim"] % len(shape) == axis:
            kept = kept[trim.args["start"] : trim.args["end"] : trim.args["step"]]
        elif trim.outputs[0].shape != trim.args["self"].shape:
            return None
    return (call, kept) if kept.step == 1 else None


def _filter_call(call: Call, side: str, first: _Spectrum | None) -> tuple[Call, _Spectrum] | None:
    """`side` names the factor that is the signal. `first` is the other one, in the first probe."""
    if not (found := _inverse(call)):
        return None
    inverse, kept = found
    product, after = _made_by(inverse.args["self"], (*_MOVES, "sum"))
    if not product or product.name not in ("mul", "matmul"):
        return None
    other_side = "other" if side == "self" else "self"
    signal, factor = _spectrum(product, side), product.args[other_side]
    # A weight that is the same as in the first probe no longer knows how it was made.
    taps = _spectrum(product, other_side) if getattr(factor, "call", None) else first
    if not signal or not taps or signal.is_conjugate or signal.from_end != taps.from_end:
        return None
    shape = product.outputs[0].shape
    sums: tuple[Move, ...] = ()
    bins = len(shape) + signal.from_end
    if product.name == "matmul":  # its factors were given one more axis, which is now summed
        bins += 1
        sums = (Move("sum", (-2,)), Move("reshape", resized(shape, bins, -1)))
    moved = _moves(after, bins)
    axis = inverse.args["dim"] % len(inverse.outputs[0].shape)
    size = inverse.outputs[0].shape[axis]
    if not moved or moved[1] != axis or {signal.size, taps.size} != {size}:
        return None
    gain = signal.gain * taps.gain * size * normalisation(size, inverse.args["norm"], True)
    delay = signal.start + (-taps.start if taps.is_conjugate else taps.start)
    args = {
        "self": signal.source,
        "taps": taps.source,
        "layout": FilterLayout(
            signal.axis, taps.axis, signal.moves, taps.moves, (*sums, *moved[0]), taps.is_conjugate
        ),
        "start": kept.start - delay,
        "gain": float(f"{gain:.9g}"),  # so that it is the same at every size, despite rounding
        "is_exact": _is_exact(signal, taps, kept),
    }
    return replace(call, name="fft_filter", args=args, label=inverse.label), taps


def _is_exact(signal: _Spectrum, taps: _Spectrum, kept: range) -> bool:
    """Whether the kept steps are those of the whole filter, with nothing wrapped round."""
    if signal.steps < signal.source.shape[signal.axis]:
        return False
    has_all_taps = taps.steps == taps.source.shape[taps.axis]
    reach = taps.start + taps.steps - 1
    if taps.is_conjugate:
        return has_all_taps and kept.stop - 1 + reach - signal.size < signal.start
    wraps = kept.start < reach and kept.start - reach + signal.size < signal.start + signal.steps
    return not wraps and (has_all_taps or kept.stop - 1 - signal.start <= reach)


def _made_by(ref: Ref, passed: tuple[str, ...]) -> tuple[Call | None, list[Call]]:
    """The nearest call that is none of `passed`, and those that lead from it to the tensor."""
    later: list[Call] = []
    while (call := ref.call) and call.name in passed and isinstance(call.args["self"], Ref):
        later.insert(0, call)
        ref = call.args["self"]
    return call, later


def _moves(calls: list[Call], axis: int) -> tuple[tuple[Move, ...], int] | None:
    """What the calls do to the axes, and where the bins end up. None unless those stay whole."""
    moves = []
    for call in calls:
        old, new, args = call.args["self"].shape, call.outputs[0].shape, call.args
        if call.name in ("permute", "transpose"):
            dims = args.get("dims") or swapped(len(old), args["dim0"], args["dim1"])
            order = tuple(dim % len(old) for dim in dims)
            moves.append(Move("permute", order))
            axis = order.index(axis)
            continue
        if call.name == "sum":
            over = tuple(dim % len(old) for dim in args.get("dim") or [axis])
            moves.append(Move("sum", over))
            old = tuple(1 if dim in over else size for dim, size in enumerate(old))
        onward = [(size, math.prod(new[dim:])) for dim, size in enumerate(new)]
        bins = call.args["self"].shape[axis], math.prod(old[axis:])
        if bins not in onward or math.prod(old) != math.prod(new):
            return None
        axis = onward.index(bins)
        moves.append(Move("reshape", resized(new, axis, -1)))
    return tuple(moves), axis


def _spectrum(product: Call, side: str) -> _Spectrum | None:
    if not isinstance(factor := product.args[side], Ref):
        return None
    transform, later = _made_by(factor, (*_MOVES, *_CONJUGATES, "mul", "div"))
    if not transform or transform.name not in ("fft_rfft", "fft_fft"):
        return None
    given, scalings = transform.args["self"], [x for x in later if x.name in ("mul", "div")]
    axis = transform.args["dim"] % len(given.shape)
    moved = _moves(later, axis)
    if not moved or given.dtype.is_complex:
        return None
    moves, from_end = moved[0], moved[1] - len(factor.shape)
    if product.name == "matmul":
        # We take it as a broadcast product of (rows, depth, 1) and (1, depth, columns).
        if from_end >= -2:
            return None
        shape = list(resized(factor.shape, moved[1], -1))
        shape.insert(len(shape) - (0 if side == "self" else 2), 1)
        moves, from_end = (*moves, Move("reshape", tuple(shape))), from_end - 1
    size = transform.args["n"] or given.shape[axis]
    gain = normalisation(size, transform.args["norm"], False)
    for call in scalings:
        if not isinstance(number := call.args["other"], int | float):
            return None
        gain *= number if call.name == "mul" else 1 / number
    is_conjugate = sum(call.name in _CONJUGATES for call in later) % 2 == 1
    source, start, steps = _unpadded(given, axis, size)
    return _Spectrum(source, axis, moves, from_end, size, start, steps, gain, is_conjugate)


def _unpadded(ref: Ref, axis: int, size: int) -> tuple[Ref, int, int]:
    """The tensor without its zero padding, where it starts in the transform, and its steps there.

    A table of taps is also followed back through a cut to the signal's length.
    """
    start, stop = 0, size
    while ref.call:
        call, stop = respelled(ref.call)[-1], min(stop, start + ref.shape[axis])
        source = call.args.get("self")
        if not isinstance(source, Ref) or len(source.shape) != len(ref.shape):
            break
        if resized(source.shape, axis, 1) != resized(ref.shape, axis, 1):
            break
        if call.name == "pad" and call.args["mode"] == "constant" and not call.args["value"]:
            *others, before, _ = call.args["pad"][: 2 * (len(ref.shape) - axis)]
            if any(others) or before < 0:
                break
            start += before
        else:
            is_cut = call.name == "slice" and not call.args["start"] and call.args["step"] == 1
            if ref.from_data or not is_cut:
                break
        ref = source
    return ref, start, min(stop - start, ref.shape[axis])
