"""Finds the axes of an ONNX model's signal from their sizes and names, and by trying the model.

Where that leaves a choice, the model is refused, and the user states its layout.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hopline import Spec
from hopline.errors import HoplineError
from hopline.models.onnx.axes import Axes
from hopline.models.onnx.file import CallFailed, OnnxFile
from hopline.models.onnx.ports import Port

_TIME_NAME = re.compile(r"(?i)t|.*(time|seq|frame|sample|step|len).*")
_PROBE_LEVELS = (0.01, 0.1, 0.5, 1.0)
_LONGEST_PROBE_SECONDS = 10


def _placements(port: Port, signal: Sequence[tuple[str, int]]) -> list[Axes]:
    """Every way in which the signal's axes fit the port's by their sizes."""
    signal = [(letter, size) for letter, size in signal if size > 1]
    found = []
    for places in itertools.permutations(range(len(port.shape)), len(signal)):
        at = dict(zip(places, signal, strict=True))
        placed = [at.get(axis, ("B", 1)) for axis in range(len(port.shape))]
        axes = Axes("".join(letter for letter, _ in placed), tuple(size for _, size in placed))
        keeps_order = axes.sizes("F") == tuple(size for letter, size in signal if letter == "F")
        if port.fits(axes.shape) and keeps_order and axes not in found:
            found.append(axes)
    return found


def _has_signal_on_batch(model: OnnxFile, axes: Axes) -> bool:
    """Whether the model takes the first axis as a batch, although we put some of the signal there.

    A batch's items do not affect each other, so reversing them would only reverse the results.
    """
    if axes.letters[0] == "B" or len(axes.letters) == 1:
        return False
    signals = [axes.noise(seed) for seed in range(2)]
    forwards = model.trial(signals)
    backwards = model.trial(signal[::-1] for signal in signals)
    restored = [np.atleast_1d(output)[::-1] for output in backwards.outputs]
    return forwards.equals(backwards._replace(outputs=restored))


def _fitting_inputs(model: OnnxFile, spec: Spec, steps: int) -> list[Axes]:
    """The placements that the model runs on, less those that its names or results speak against."""
    port = model.input
    signal = [*(("F", size) for size in spec.shape[1:]), ("T", steps)]
    if "complex" in spec.dtype:
        signal.append(("P", 2))
    found = _placements(port, signal) or _placements(port, [("C", spec.channels), *signal])
    # By ONNX's own convention, real and imaginary parts come last.
    found = [axes for axes in found if axes.letters.endswith("P")] or found
    timed = [a for a in port.free_axes if _TIME_NAME.fullmatch(str(port.shape[a]))]
    if len(timed) == 1:
        found = [axes for axes in found if axes.letters[timed[0]] == "T"] or found
    working, failures = [], []
    for axes in found:
        try:
            model.trial([axes.noise()] * 2)
            working.append(axes)
        except CallFailed as failure:
            failures.append(failure)
    if failures and not working:
        model.require_known_sizes(found[-1].noise())
        raise failures[-1]
    if len(working) == 1 and not model.feeds:  # without state, steps may well go in as a batch
        return working
    unbatched = [axes for axes in working if not _has_signal_on_batch(model, axes)]
    return unbatched if unbatched or model.feeds else working


def find_input(model: OnnxFile, spec: Spec, steps: int) -> Axes:
    """`steps` are those of one call."""
    found = _fitting_inputs(model, spec, steps)
    if not found:
        raise HoplineError(
            f"its input is {model.input}, but a call takes {steps} step(s) of {spec.form}.\n"
            "Set hop to fit, or name the axes with `layout`."
        )
    if len(found) > 1:
        raise _unknown_input(model.input, found)
    if steps == 1 and model.input.free_axes:
        # One step fits anywhere. Two show which axis is time, and so which is in the output.
        try:
            longer = [axes.lasting(1) for axes in _fitting_inputs(model, spec, 2)]
        except HoplineError:
            longer = []
        if len(longer) == 1 and longer[0].shape == found[0].shape:
            return longer[0]
        if len(longer) > 1 and not model.feeds:  # it may be an offline model, along any of them
            raise _unknown_input(model.input, longer)
    return found[0]


def _unknown_input(port: Port, choices: Sequence[Axes]) -> HoplineError:
    letters = " or ".join(axes.letters for axes in choices)
    return HoplineError(
        f"the axes of its input {port} could be {letters}.\nSay which with `layout`."
    )


def _unknown_output(shape: tuple[int, ...]) -> HoplineError:
    return HoplineError(
        f"nothing tells which axis of its output {list(shape)} is time, if any.\n"
        "Give `out_layout` a letter for each: B for batch, T for time, F for features. "
        "Without a T, the output is one frame a hop."
    )


def _growth(model: OnnxFile, given: Axes, steps: int, shape: tuple[int, ...]) -> np.ndarray | None:
    """What further steps add to each axis of the output. None if the model does not take them."""
    if "T" not in given.letters:
        return None
    try:
        longer = model.trial([given.lasting(given.size("T") + steps).noise()]).outputs[0]
    except CallFailed:
        return None
    return np.subtract(longer.shape, shape) if longer.ndim == len(shape) else None


def _onsets(model: OnnxFile, given: Axes, start: int, calls: int) -> np.ndarray | None:
    """Where a change to the input from step `start` on first shows, along each output axis."""
    is_late = np.indices(given.shape, sparse=True)[given.letters.index("T")] >= start
    changed = np.array(False)
    for seed, level in enumerate(_PROBE_LEVELS):
        plain, other = given.noise(seed, level), given.noise(seed + len(_PROBE_LEVELS), level)
        before = np.array(model.trial([plain] * calls).outputs)
        switched = [np.where(is_late, other, plain), *[other] * (calls - 1)]
        after = np.array(model.trial(switched).outputs)
        changed = changed | (np.nan_to_num(before) != np.nan_to_num(after))
    first = next((call for call in changed if call.any()), None)
    return None if first is None else np.argwhere(first).min(0)


def _staggered_axis(
    model: OnnxFile, given: Axes, hop: int, delay: int, shape: tuple[int, ...]
) -> int | None:
    """The time axis of an output of fixed size: along it, a later change shows later."""
    context = given.size("T") - hop
    calls = delay // hop + 2
    early, late = (_onsets(model, given, context + start, calls) for start in (0, hop // 2))
    if early is None or late is None:
        raise _unknown_output(shape)
    # The change came half a hop later, so along time it shows about half the axis later.
    shifts = (late - early) % shape / shape
    match np.flatnonzero(shifts).tolist():
        case []:
            return None
        case [axis] if abs(shifts[axis] - hop // 2 / hop) <= 0.25:
            return int(axis)
    raise _unknown_output(shape)


def _lettered(shape: tuple[int, ...], wide_letters: Sequence[str]) -> Axes:
    """Gives the letters to the axes with more than one value, and B to the others."""
    letters = iter(wide_letters)
    return Axes("".join(next(letters) if size > 1 else "B" for size in shape), shape)


def _letters_by_size(sizes: Sequence[int], known: Sequence[tuple[str, int]]) -> list[str] | None:
    """The letters of `known`, if these are its sizes: in the same order, or all different."""
    if list(sizes) == [size for _, size in known]:
        return [letter for letter, _ in known]
    letters = {size: letter for letter, size in known}
    if len(letters) == len(known) and sorted(sizes) == sorted(letters):
        return [letters[size] for size in sizes]
    return None


def _around_time(given: Axes, shape: tuple[int, ...], time: int) -> Axes:
    """The output's axes, once we know which is time. The others are the input's, or features."""
    others = [size for axis, size in enumerate(shape) if size > 1 and axis != time]
    frame = [(letter, size) for letter, size in given.wide if letter != "T"]
    letters = _letters_by_size(others, frame) or "F" * len(others)
    rest = _lettered(shape[:time] + shape[time + 1 :], letters)
    return Axes(f"{rest.letters[:time]}T{rest.letters[time:]}", shape)


def find_output(
    model: OnnxFile, given: Axes, spec: Spec, hop: int, delay: int, shape: tuple[int, ...]
) -> Axes:
    """`shape` is what the model returns for an input of `given`."""
    sizes = [size for size in shape if size > 1]
    if given.letters.count("T") > 1:
        if sizes and shape != given.shape:
            raise _unknown_output(shape)
        return given if sizes else _lettered(shape, "")
    growth = _growth(model, given, hop, shape)
    if growth is None:
        return _fixed_output(model, given, hop, delay, shape) if sizes else _lettered(shape, "")
    if not growth.any():
        # Its frames may lie further apart than a hop.
        later = _growth(model, given, max(math.ceil(spec.rate), 4 * hop), shape)
        if later is not None and later.any():
            raise _uneven(shape, int(later.argmax()), hop, "one further hop adds none")
        return _lettered(shape, "F" * len(sizes))
    time, *others = np.flatnonzero(growth).tolist()
    if others:
        raise _unknown_output(shape)
    if shape[time] != growth[time]:
        raise _uneven(shape, time, hop, f"each further hop adds {growth[time]}")
    if not model.feeds:
        _require_seamless(model, given, hop, time, _LONGEST_PROBE_SECONDS * spec.rate / hop)
    return _around_time(given, shape, time)


def _require_seamless(
    model: OnnxFile, given: Axes, hop: int, time: int, most_hops: Fraction
) -> None:
    """Refuses an offline model. It would run on single hops, but miss the signal around each."""
    # Short signals come first: they show most such models, and attention is costly on long ones.
    longest = max(math.ceil(most_hops), 2)
    for hops in [*(count for count in (2, 32, 512) if count < longest), longest]:
        longer = given.lasting(given.size("T") + (hops - 1) * hop)
        quiet_positive, loud_signed = longer.noise(0, 0.05), longer.noise(1, 2) - 1
        for signal in (quiet_positive, loud_signed):
            try:
                is_seamless = _hops_match_whole(model, given, hop, time, signal)
            except CallFailed:  # it takes no such signal, so there is nothing to differ from
                continue
            if not is_seamless:
                raise HoplineError(
                    "it has no state, and gives other results a hop at a time than on a longer "
                    "signal.\nUse a streaming export, or stream its PyTorch source in a `torch` "
                    "node. If it is meant to see each hop alone, name the output's axes with "
                    "`out_layout`."
                )


def _hops_match_whole(
    model: OnnxFile, given: Axes, hop: int, time: int, signal: np.ndarray
) -> bool:
    """Tries the first hops, which have most of the signal after them, and the last."""
    axis, window = given.letters.index("T"), np.arange(given.size("T"))
    hops = (signal.shape[axis] - len(window)) // hop + 1
    tried = sorted({*range(hops)[:4], *range(hops)[-4:]})
    whole, *parts = model.trial(
        [signal, *(signal.take(window + index * hop, axis) for index in tried)]
    ).outputs
    steps = parts[0].shape[time]
    if whole.shape[time] != hops * steps:
        return False
    wanted = whole.take([index * steps + step for index in tried for step in range(steps)], time)
    peak = abs(whole[np.isfinite(whole)]).max(initial=0)
    return np.allclose(np.concatenate(parts, time), wanted, 0, 1e-4 * peak, equal_nan=True)


def _fixed_output(
    model: OnnxFile, given: Axes, hop: int, delay: int, shape: tuple[int, ...]
) -> Axes:
    """The output's axes for a model that takes only one length, so that we cannot see time grow."""
    sizes = [size for size in shape if size > 1]
    one_hop = given.lasting(hop) if "T" in given.letters else given
    same_form = _letters_by_size(sizes, one_hop.wide)
    # As many values as a hop has steps, but on another axis, may just as well be features.
    may_be_features = hop > 1 and sizes == [hop] and shape != one_hop.shape
    is_plain = same_form and len(set(sizes)) == len(sizes) and not may_be_features
    time = None if is_plain or hop == 1 else _staggered_axis(model, given, hop, delay, shape)
    if time is not None:
        if hop < shape[time] == given.size("T"):
            raise _uneven(shape, time, hop, "that is as long as hop and context together")
        if shape[time] % hop and hop % shape[time]:
            raise _uneven(shape, time, hop, "neither is a multiple of the other")
        return _around_time(given, shape, time)
    if same_form and not may_be_features:
        return _lettered(shape, same_form)
    # A vocoder takes (1, bands, 1) and gives (1, 1, samples): its values lie on another axis.
    has_moved = (
        len(shape) == len(given.shape)
        and given.size("F") not in (1, sizes[0])
        and given.letters[shape.index(sizes[0])] != "F"
    )
    if len(sizes) > 1 or sizes[0] == hop or has_moved:
        raise _unknown_output(shape)
    return _lettered(shape, "F")


def _uneven(shape: tuple[int, ...], time: int, hop: int, doubt: str) -> HoplineError:
    return HoplineError(
        f"its output {list(shape)} has {shape[time]} steps for a hop of {hop}, but {doubt}.\n"
        "Set hop and context so that each call gives just its own steps. "
        "If they are right, name the output's axes with `out_layout`."
    )


def find_picture_input(port: Port, spec: Spec) -> Axes:
    """Colour is on the first axis that has a size of three, or else before height and width."""
    if len(port.shape) < 3:
        raise HoplineError(
            f"its input {port} is no picture.\nSet `input`, or name its axes with `layout`."
        )
    colour = port.shape.index(3) if 3 in port.shape else len(port.shape) - 3
    letters = "B" * (len(port.shape) - 3) + "HW"
    letters = f"{letters[:colour]}C{letters[colour:]}"
    shape = tuple(dict(zip("CHW", spec.shape, strict=True)).get(letter, 1) for letter in letters)
    if not port.fits(shape):
        raise HoplineError(
            f"its input is {port}, but a frame is {list(shape)}.\n"
            "Add a `resize` before it, or name the axes with `layout`."
        )
    return Axes(letters, shape)


def find_picture_output(given: Axes, shape: tuple[int, ...]) -> Axes:
    """A picture if it has three colours. Otherwise features, whose first axis counts channels."""
    sizes = [size for size in shape if size > 1]
    if len(sizes) > 3:
        raise _unknown_output(shape)
    orders = ("HWC", "CHW") if given.letters.endswith("C") else ("CHW", "HWC")
    if len(shape) > 3 or (len(shape) == 3 and shape[0] > 1):
        for letters in orders:
            if len(sizes) == 3 and sizes[letters.index("C")] == 3:
                return _lettered(shape, letters)
    batch = "B" if len(shape) > 1 and shape[0] == 1 else ""
    rank = len(shape) - len(batch)
    if rank == 3 and orders[0] == "HWC":
        return Axes(batch + "FFC", shape)
    return Axes(batch + "".join("F" if axis else "C" for axis in range(rank)), shape)
