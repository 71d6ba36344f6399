"""Fourier transforms within a frame, and filters that are applied by one long transform"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal
from hopline.compiler.rounding import ceil_div
from hopline.compiler.rules.registry import COMPLEX_RULES, rule
from hopline.compiler.signal import Complex, Signal, align, parts_of
from hopline.compiler.tracing.probes import Varying
from hopline.program import ops
from hopline.program.value import Array, Value, constant, reshape

_NAMES = ("fft_rfft", "fft_irfft", "fft_fft", "fft_ifft")
# Up to here, each row has a matrix of its own for the second round, which saves a pass. Beyond it
# those would take a megabyte, so the rows are first turned by their twiddle factors, and share one.
_LONGEST_WITH_FOLDED_TWIDDLES = 1024


def _as_real_map(matrix: Array, inputs: int, outputs: int) -> Array:
    """A complex (..., from, to) matrix as a real (..., parts * from, parts, to) one."""
    rows = [np.stack([m.real, m.imag][:outputs], -2) for m in (matrix, 1j * matrix)[:inputs]]
    return np.concatenate(rows, -3)


def _times_complex(x: Value, factors: Array) -> Value:
    """`x` has its real and imaginary parts on its last axis but one, which `factors` lack."""
    from_real, from_imaginary = (
        ops.narrow(x, x.ndim - 2, part, 1) * constant(np.stack([z.real, z.imag], -2), x.dtype)
        for part, z in enumerate((factors, 1j * factors))
    )
    return from_real + from_imaginary


def _transform(parts: list[Value], n: int, turn: complex, count: int, outputs: int) -> list[Value]:
    """The first `count` terms of a DFT of (frames, steps) parts, in two rounds of products.

    Step `columns * a + b` reaches term `p + rows * q` through a sum over a, then one over b.
    That is about 3 n^1.5 multiply-adds, in shapes that every backend runs at full speed.
    """
    frames, steps = parts[0].shape
    dtype = parts[0].dtype
    columns = max(size for size in range(1, math.isqrt(n) + 1) if n % size == 0)
    rows = n // columns
    used = ceil_div(steps, columns)  # the other rows would hold only padding
    grids = [
        reshape(ops.pad(x, 1, 0, used * columns - steps), (frames, used, columns)) for x in parts
    ]
    a, p = np.arange(used)[:, None], np.arange(rows)
    first = _as_real_map(np.exp(turn * (a * p % rows) / rows), len(parts), 2)
    first = first.T.reshape(2 * rows, -1)
    inner = ops.matmul(constant(first, dtype), ops.concat(grids, 1), exact=True)
    b, q = np.arange(columns)[:, None], np.arange(ceil_div(count, rows))
    if n <= _LONGEST_WITH_FOLDED_TWIDDLES:
        inner = ops.move_axis(reshape(inner, (frames, rows, 2 * columns)), 1, 0)
        second = np.exp(turn * (b * (p[:, None, None] + rows * q) % n) / n)
        second = _as_real_map(second, 2, outputs).reshape(rows, 2 * columns, -1)
        terms = ops.matmul(inner, constant(second, dtype), exact=True)
        terms = ops.transpose(reshape(terms, (rows, frames, outputs, len(q))), [2, 1, 3, 0])
    else:
        twiddles = np.exp(turn * p[:, None] * b.T / n)
        inner = _times_complex(reshape(inner, (frames, rows, 2, columns)), twiddles)
        second = _as_real_map(np.exp(turn * (b * q % columns) / columns), 2, outputs)
        second = second.reshape(2 * columns, -1)
        inner = reshape(inner, (frames * rows, 2 * columns))
        terms = ops.matmul(inner, constant(second, dtype), exact=True)
        terms = ops.transpose(reshape(terms, (frames, rows, outputs, len(q))), [2, 0, 3, 1])
    terms = ops.narrow(reshape(terms, (outputs, frames, len(q) * rows)), 2, 0, count)
    return [reshape(ops.narrow(terms, 0, part, 1), (frames, count)) for part in range(outputs)]


def normalisation(n: int, norm: str | None, inverse: bool) -> float:
    if norm == "ortho":
        return float(n**-0.5)
    is_divided = not inverse if norm == "forward" else inverse
    return 1 / n if is_divided else 1.0


@rule(*_NAMES, varying=True)
@rule(*_NAMES, varying=True, table=COMPLEX_RULES)
def fourier(op: Operation, x: Signal | Complex, n: Any, dim: int, norm: str | None) -> Any:
    name = op.name
    given = [part.move_axis(dim, -1) for part in parts_of(x)]
    last, size = given[0].ndim - 1, given[0].shape[-1]
    if given[0].axis == last:
        raise Refusal(
            "transforms the whole signal", "Cut it into frames first, as torch.stft does."
        )
    if isinstance(n, Varying):
        raise Refusal("has a size that depends on the input's length", "Use a constant there.")
    inverse = name in ("fft_ifft", "fft_irfft")
    real_output = name == "fft_irfft"
    n = n or (2 * (size - 1) if real_output else size)
    steps = min(size, n // 2 + 1 if real_output else n)
    weights = np.full(steps, normalisation(n, norm, inverse))
    if real_output:
        weights[1 : (n + 1) // 2] *= 2  # each of these stands for its mirror image too
    values, time = align([axes.narrow(part, last, 0, steps) for part in given])
    scale = constant(weights, op.dtype)
    flat = [reshape(value * scale, (value.size // steps, steps)) for value in values]
    count = n // 2 + 1 if name == "fft_rfft" else n
    turn = math.tau * (1j if inverse else -1j)
    terms = _transform(flat, n, turn, count, outputs=1 if real_output else 2)
    if name == "fft_rfft":  # the first and last bins are real: with -0 their angle could be -pi
        has_phase = constant((np.arange(count) * 2) % n != 0)
        terms[1] = has_phase.where(terms[1], 0.0)
    shape = (*values[0].shape[:-1], count)
    results = [Signal(reshape(term, shape), time).move_axis(-1, dim) for term in terms]
    return results[0] if real_output else Complex(*results)


@dataclass(frozen=True)
class Move:
    """One change to a spectrum's axes that leaves its bins alone, and so suits a signal as well."""

    kind: Literal["permute", "sum", "reshape"]
    numbers: tuple[int, ...]
    """The order of axes, the axes to sum, or the new shape with -1 for the bins."""


@dataclass(frozen=True)
class FilterLayout:
    """How a model lines up the spectra of a signal and of its taps, and what it makes of them."""

    signal_axis: int
    taps_axis: int
    signal_moves: tuple[Move, ...]
    taps_moves: tuple[Move, ...]
    product_moves: tuple[Move, ...]
    correlates: bool


def _moved(x: Signal, axis: int, moves: tuple[Move, ...]) -> tuple[Signal, int]:
    """`axis` stands where the bins did. Also gives where it ends up."""
    for move in moves:
        if move.kind == "permute":
            x, axis = x.permute(move.numbers), move.numbers.index(axis)
        elif move.kind == "sum":
            x = x.reduce("sum", move.numbers)
        else:
            size, axis = x.shape[axis], move.numbers.index(-1)
            x = x.rearranged(reshape(x.value, ops.resized(move.numbers, axis, size)), axis)
    return x, axis


@rule("fft_filter", varying=True)
def filter_by_transform(
    op: Operation,
    x: Signal,
    taps: Signal,
    layout: FilterLayout,
    start: Any,
    gain: Any,
    is_exact: Any,
) -> Signal:
    """The call that `fft_filters.py` makes."""
    time = x.time_along(layout.signal_axis)
    assert time is not None
    x, axis = _moved(x, layout.signal_axis, layout.signal_moves)
    from_end = axis - x.ndim
    kept = op.lowering.times.matching(op.output.sizes(op.output_time_axis()), time.rate)
    if is_exact is not True or not kept or isinstance(start, Varying) or isinstance(gain, Varying):
        raise Refusal(
            "filters in a way that depends on the size of the transform",
            "Make that size at least the signal's length plus the filter's, and cut the result to "
            "the signal's length.",
        )
    taps, _ = _moved(taps, layout.taps_axis, layout.taps_moves)
    rank = max(x.ndim, taps.ndim)
    x, taps = (each.with_rank(rank).move_axis(from_end, -1) for each in (x, taps))
    count, shape = taps.shape[-1], np.broadcast_shapes(x.shape[:-1], taps.shape[:-1])
    channels, weights = math.prod(shape), taps.value * gain
    if not layout.correlates:
        weights = ops.take(weights, constant(range(count)[::-1]), rank - 1)
    weights = reshape(ops.broadcast(weights, (*shape, count)), (channels, 1, count))

    x = x.like(ops.broadcast(x.value, (*shape, time.steps))).regroup(0, rank - 1, 1, channels)
    # Any padding at the end makes all later steps zero.
    x = axes.pad(x, 2, (0 if layout.correlates else count - 1) - start, 1)
    steps, filtered = axes.frames(x, 2, count, 1)
    y = Signal(ops.conv(steps, weights, (1,), (1,), channels), filtered)
    y = axes.with_length(y, kept.length).regroup(0, 2, *shape).move_axis(-1, from_end)
    return _moved(y, rank + from_end, layout.product_moves)[0]
