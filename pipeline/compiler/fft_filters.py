"""Finds `irfft(rfft(x, n) * rfft(taps, n), n)` along time, and makes it one call: a filter.

Within a frame the transforms stream as they are, and cost less than the filter would. So this
spelling, unlike those in `tracing/spellings.py`, needs all the probes to show which axis is time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hopline.compiler.rules.fourier import normalisation
from hopline.compiler.tracing.calls import Call, Ref
from hopline.compiler.tracing.probes import ProbedCall
from hopline.compiler.tracing.spellings import COPIES, RESHAPES, respelled

_INVERSES = ("fft_irfft", "fft_ifft")
_AFTER_INVERSE = (*COPIES, "to", "real", "slice")


@dataclass(frozen=True)
class _Spectrum:
    """One factor of the product, in terms of the tensor that was transformed."""

    source: Ref
    axis: int  # of the source
    shape: tuple[int, ...]  # of the factor, which may have more or fewer axes of other kinds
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
    args = call.args
    signal, taps = args["self"], args["taps"]
    return signal.first.from_data and signal.growing == [args["signal_axis"]] and not taps.growing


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
    shape, product = inverse.outputs[0].shape, inverse.args["self"].call
    if not product or product.name != "mul":
        return None
    from_end = inverse.args["dim"] % len(shape) - len(shape)
    factor = product.args["other" if side == "self" else "self"]
    signal = _spectrum(product.args[side], from_end)
    # A weight that is the same as in the first probe no longer knows how it was made.
    taps = _spectrum(factor, from_end) if getattr(factor, "call", None) else first
    size = shape[from_end]
    if not signal or not taps or signal.is_conjugate or {signal.size, taps.size} != {size}:
        return None
    gain = signal.gain * taps.gain * size * normalisation(size, inverse.args["norm"], True)
    delay = signal.start + (-taps.start if taps.is_conjugate else taps.start)
    args = {
        "self": signal.source,
        "taps": taps.source,
        "signal_axis": signal.axis,
        "taps_axis": taps.axis,
        "axis": from_end,
        "signal_shape": _without_steps(signal.shape, from_end),
        "taps_shape": _without_steps(taps.shape, from_end),
        "start": kept.start - delay,
        "gain": float(f"{gain:.9g}"),  # so that it is the same at every size, despite rounding
        "correlates": taps.is_conjugate,
        "is_exact": _is_exact(signal, taps, kept),
    }
    return replace(call, name="fft_filter", args=args, label=inverse.label), taps


def _without_steps(shape: tuple[int, ...], axis: int) -> list[int]:
    sizes = list(shape)
    del sizes[axis]
    return sizes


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


def _spectrum(factor: object, from_end: int) -> _Spectrum | None:
    if not isinstance(factor, Ref) or len(factor.shape) < -from_end:
        return None
    ref, gain, is_conjugate = factor, 1.0, False
    while (call := ref.call) and call.name not in ("fft_rfft", "fft_fft"):
        if call.name in ("mul", "div") and isinstance(number := call.args["other"], int | float):
            gain *= number if call.name == "mul" else 1 / number
        elif call.name in ("_conj", "_conj_physical"):
            is_conjugate = not is_conjugate
        elif call.name not in (*RESHAPES, *COPIES, "to"):
            return None
        ref = call.args["self"]
    if not call or call.args["self"].dtype.is_complex:
        return None
    axis = call.args["dim"] % len(ref.shape)
    bins_onward = ref.shape[axis], math.prod(ref.shape[axis:])
    if bins_onward != (factor.shape[from_end], math.prod(factor.shape[from_end:])):
        return None
    size = call.args["n"] or call.args["self"].shape[axis]
    source, start, steps = _unpadded(call.args["self"], axis, size)
    gain *= normalisation(size, call.args["norm"], False)
    return _Spectrum(source, axis, factor.shape, size, start, steps, gain, is_conjugate)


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
        if _without_steps(source.shape, axis) != _without_steps(ref.shape, axis):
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
