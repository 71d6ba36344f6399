"""Applies the rule for one call, and holds its results to the types and shapes that torch gave."""

from __future__ import annotations

from typing import Any

import torch

from hopline.compiler import attention, axes, decays
from hopline.compiler.dtypes import as_traced
from hopline.compiler.fallback import through_torch
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import NeedsLongerProbes, Refusal
from hopline.compiler.rules import COMPLEX_RULES, RULES, only_moves_values
from hopline.compiler.signal import Complex, Signal, each_part
from hopline.compiler.tracing.calls import leaves, map_leaves
from hopline.compiler.tracing.probes import ProbedTensor, Varying
from hopline.program import ops
from hopline.program.value import DOUBLE, FLOAT, INT, DType

# Their arguments each keep their own precision, whatever that of the first result.
_OWN_TYPES = ("scan", "loop", "extend_to_longest")
# The arguments that hold a linear operation's values. The others say where they go.
_OPERANDS = ("self", "other", "input", "tensors", "src", "value")
# Tensors with two time axes have no values until a later call shows which pairs matter.
_WITHOUT_VALUES = (attention.AttentionScores, attention.Unshifted, decays.DecayMatrix)


def apply_rule(
    op: Operation, args: dict[str, Any], positional: bool, in_float64: bool
) -> list[Any]:
    """Gives the call's results. With `in_float64`, they keep more precision than torch's do."""
    if in_float64:
        args = map_leaves(_positions_as_float64, args)
    elif op.call.first.outputs and op.dtype.kind == "f" and op.name not in _OWN_TYPES:
        args = map_leaves(lambda x: _floats_as(x, op.dtype), args)
    try:
        results = _run_rule(op, args)
    except Refusal:
        if not op.clock.window:
            raise
        # From here on, a sliding-window model cannot share work between its windows. Each hop
        # then works on one whole window, which has no time axis and so suits any rule.
        results = _run_rule(op, map_leaves(lambda x: each_part(axes.whole_window, x), args))
    checked = []
    for index, result in enumerate(results if isinstance(results, list) else [results]):
        if not isinstance(result, _WITHOUT_VALUES):
            traced = op.call.output(index)
            if not in_float64:
                result = _with_traced_type(op, result, traced)
            _check_shape(op, result, traced, positional)
        checked.append(result)
    return checked


def _run_rule(op: Operation, args: dict[str, Any]) -> Any:
    is_complex = any(isinstance(x, Complex | complex) for x in leaves(args))
    rule = RULES.get(op.name)
    if is_complex:
        rule = COMPLEX_RULES.get(op.name, rule)
    varying = [key for key, x in args.items() if any(isinstance(v, Varying) for v in leaves(x))]
    if varying and not (rule and rule.varying):
        raise Refusal(
            f"has an argument ({varying[0]}) that depends on the input's length",
            "Use a constant there.",
        )
    if not (rule and rule.frames):
        only_moves = rule and rule.moves
        fill = axes.padding_filled_unless_mirrored if only_moves else axes.padding_filled
        args = map_leaves(lambda x: each_part(fill, x), args)
    if decays.involves_decays(op, args):
        return decays.lower(op, args)
    if attention.involves_scores(op, args):
        return attention.lower(op, args)
    if is_complex and op.name not in COMPLEX_RULES:
        if not (rule and rule.linear):
            raise Refusal("has no rule for complex numbers", "Apply it to .real and .imag.")
        return Complex(rule(op, _one_part(args, 0)), rule(op, _one_part(args, 1)))
    return rule(op, args) if rule else through_torch(op, args)


def _one_part(args: dict[str, Any], part: int) -> dict[str, Any]:
    """The arguments of a linear operation on the real parts (0), or on the imaginary ones (1)."""

    def pick(x: Any) -> Any:
        if isinstance(x, Signal | Complex):
            return Complex.of(x).parts[part]
        if x is None:
            return None
        return complex(x).imag if part else complex(x).real

    return {name: map_leaves(pick, x) if name in _OPERANDS else x for name, x in args.items()}


def _positions_as_float64(x: Any) -> Any:
    is_positions = isinstance(x, Signal) and x.time and x.value.dtype == INT
    return x.map(DOUBLE.name) if is_positions else x


def _floats_as(x: Any, dtype: DType) -> Any:
    """An operation works in the precision of its result."""

    def convert(part: Signal) -> Signal:
        is_other_float = part.value.dtype in (FLOAT, DOUBLE) and part.value.dtype != dtype
        return part.map(dtype.name) if is_other_float else part

    return each_part(convert, x)


def _with_traced_type(op: Operation, result: Any, traced: ProbedTensor) -> Any:
    dtype = traced.first.dtype
    if dtype.is_complex:
        result = Complex.of(result)
    elif isinstance(result, Complex):
        result = result.is_nonzero() if dtype == torch.bool else result.real
    is_exact = only_moves_values(op.name)
    return each_part(lambda part: as_traced(part, dtype, is_exact), result)


def _check_shape(op: Operation, result: Any, traced: ProbedTensor, positional: bool) -> None:
    """Refuses a result unless the length that its rule worked out is right at every probe."""
    real = result.real if isinstance(result, Complex) else result
    for units, ref in traced.by_length.items():
        shape = real.shape
        if time := real.time:
            shape = ops.resized(shape, time.axis, time.outer * time.length(units))
            # A single step could be mistaken for an axis that is only there to broadcast.
            if ref.shape[time.axis] < 2 and not op.clock.window and not positional:
                raise NeedsLongerProbes
        if shape != ref.shape:
            raise Refusal("gives a shape that does not follow its input step for step")
