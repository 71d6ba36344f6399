"""Writes a Program as an ONNX model, with state as explicit inputs and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, assert_never

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hopline.backends.signed_zeros import values_whose_zero_is_signed
from hopline.errors import HoplineError
from hopline.program import operations as op
from hopline.program.program import Program
from hopline.program.streaming import output_name
from hopline.program.value import BOOL, INT, DType, Shape, Value

OPSET, IR_VERSION = 18, 9
# ONNX's operator for each row of `POINTWISE`. `_Writer._pointwise` has the cases that need more.
OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "rounded_mul": "Mul",
    "div": "Div",
    "quotient": "Div",
    "max": "Max",
    "min": "Min",
    "neg": "Neg",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "round": "Round",
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "and": "And",
    "or": "Or",
    "xor": "Xor",
    "shift": "Div",
    "where": "Where",
    "exp": "Exp",
    "log": "Log",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "atan": "Atan",
    "erf": "Erf",
    "sigmoid": "Sigmoid",
    "pow": "Pow",
}


def state_names(name: str) -> tuple[str, str]:
    """What a piece of state is called going in, and coming out."""
    return f"state/{name}", f"next/{name}"


def to_onnx(program: Program, slots: int, pausable: bool = False) -> onnx.ModelProto:
    """A `pausable` model also takes the `active` mask."""
    return _Writer(program, slots).model(pausable)


class _Writer:
    """Translates a Program value by value. Here every tensor is a name in ONNX's graph."""

    def __init__(self, program: Program, slots: int) -> None:
        self._program, self._slots = program, slots
        self._nodes: list[onnx.NodeProto] = []
        self._initialisers: list[onnx.TensorProto] = []
        self._names: dict[Value, str] = {}
        self._scan_results: dict[Value, list[str]] = {}
        self._constants: dict[tuple[Value, Shape], str] = {}
        self._fresh: dict[str, str] = {}
        self._numbers = itertools.count()
        self._signed = values_whose_zero_is_signed(program)

    def model(self, pausable: bool) -> onnx.ModelProto:
        program = self._program
        self._write(program.values)
        self._fresh |= {old.name: self._full(new) for old, new in program.updates.items()}
        inputs = [self._info(name, x.shape, x.dtype) for name, x in program.inputs.items()]
        outputs = [
            self._named(output_name(index), self._full(y), y.shape, y.dtype)
            for index, y in enumerate(program.outputs)
        ]
        if pausable:
            inputs.append(self._info("active", (), BOOL))
        signed_state = {value.name for value in self._signed if value.state_shape is not None}
        for name, (shape, dtype) in program.state.items():
            (old, new), fresh = state_names(name), self._fresh[name]
            if pausable:
                active = self._reshaped("active", (self._slots, *[1] * len(shape)))
                fresh = self._select(dtype, active, fresh, old, keeps_sign=name in signed_state)
            inputs.append(self._info(old, shape, dtype))
            outputs.append(self._named(new, fresh, shape, dtype))
        graph = helper.make_graph(self._nodes, "hopline", inputs, outputs, self._initialisers)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="hopline"
        )

    def _write(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value.op, op.Scan):
                self._scan_results[value] = self._scan(value.op.body, value.args)
            elif not value.is_constant:  # a constant is written where it is first read
                self._names[value] = self._operation(value)

    def _operation(self, value: Value) -> str:
        """Writes its nodes, and returns the name of its result. Axis 0 is the slots'."""
        args, whole_shape = value.args, (self._slots, *value.shape)
        match value.op:
            case op.Input(name):
                return name
            case op.State(name):
                return state_names(name)[0]
            case op.Pointwise(function):
                return self._pointwise(function, value)
            case op.Cast(dtype):
                return self._converted(self._of(args[0]), dtype)
            case op.Reshape():
                return self._reshaped(self._of(args[0]), whole_shape)
            case op.Transpose(order):
                axes = [0, *(axis + 1 for axis in order)]
                return self._node("Transpose", self._of(args[0]), perm=axes)
            case op.Slice(axis, start, count, stride):
                return self._sliced(self._of(args[0]), axis, start, count, stride)
            case op.Broadcast():
                return self._node("Expand", self._of(args[0]), self._integers(whole_shape))
            case op.Concat(axis):
                return self._node("Concat", *map(self._full, args), axis=axis + 1)
            case op.Take():
                return self._take(*args)
            case op.Reduce():
                return self._reduce(value.op, *args)
            case op.Matmul():
                return self._matmul(*args)
            case op.Conv():
                return self._conv(value.op, value, *args)
            case op.History():
                return self._history(value.op, *args)
            case op.Result(index):
                return self._scan_results[args[0]][index]
            case op.Torch(operator):
                raise HoplineError(
                    f"ONNX has no form of {operator}.\n"
                    "Write it with operations that the manual lists, or run on the torch backend."
                )
            case op.Constant() | op.Parameter() | op.Scan():
                raise ValueError(f"{value} has no node of its own")
            case _:
                assert_never(value.op)

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def _node(self, operator: str, *inputs: str, **attrs: Any) -> str:
        name = self._name()
        # Before 1.22, ONNX Runtime's optimiser fails on nodes that have no name of their own.
        self._nodes.append(
            helper.make_node(operator, inputs, [name], f"{operator}_{name}", **attrs)
        )
        return name

    def _array(self, data: Any) -> str:
        self._initialisers.append(numpy_helper.from_array(np.array(data), name := self._name()))
        return name

    def _integers(self, numbers: Iterable[int]) -> str:
        return self._array(np.array(list(numbers), np.int64))

    def _info(self, name: str, shape: Shape, dtype: DType) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_value_info(name, kind, (self._slots, *shape))

    def _named(self, name: str, source: str, shape: Shape, dtype: DType) -> onnx.ValueInfoProto:
        self._nodes.append(helper.make_node("Identity", [source], [name], f"Identity_{name}"))
        return self._info(name, shape, dtype)

    def _of(self, value: Value, shape: Shape | None = None) -> str:
        """A constant comes without the slot axis, which broadcasting supplies."""
        if not value.is_constant:
            return self._names[value]
        key = (value, value.shape if shape is None else shape)
        if key not in self._constants:
            self._constants[key] = self._array(value.array.reshape(key[1]))
        return self._constants[key]

    def _full(self, value: Value) -> str:
        """With the slot axis, even for a constant."""
        if not value.is_constant:
            return self._of(value)
        return self._node("Expand", self._of(value), self._integers((self._slots, *value.shape)))

    def _reshaped(self, name: str, shape: Sequence[int]) -> str:
        return self._node("Reshape", name, self._integers(shape))

    def _converted(self, name: str, dtype: DType) -> str:
        return self._node("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _select(self, dtype: DType, mask: str, *choices: str, keeps_sign: bool) -> str:
        if keeps_sign:
            # ONNX Runtime's Where turns a -0 of its first choice into 0. So each choice goes
            # second, beside ones, and the two are multiplied. It would optimise a Not away.
            one, inverse = self._array(dtype.type(1)), self._node("Xor", mask, self._array(True))
            chosen = self._node("Where", inverse, one, choices[0])
            return self._node("Mul", chosen, self._node("Where", mask, one, choices[1]))
        if dtype != BOOL:
            return self._node("Where", mask, *choices)
        numbers = (self._converted(choice, INT) for choice in choices)
        return self._converted(self._node("Where", mask, *numbers), BOOL)

    def _pointwise(self, function: str, value: Value) -> str:
        if function == "shift":  # ONNX shifts only unsigned integers
            x, bits = value.args
            return self._node(OPERATORS[function], self._of(x), self._array(2**bits.array))
        if function == "max" and value.dtype.kind == "f" and _is_zero(value.args[1]):
            return self._node("Relu", self._of(value.args[0]))  # which fuses into a product
        args = [self._of(arg) for arg in value.args]
        if function == "where":
            return self._select(value.dtype, *args, keeps_sign=value in self._signed)
        if function == "copysign":
            return self._copysign(value.dtype, *args)
        prefix = "Bitwise" if function in ("and", "or", "xor") and value.dtype == INT else ""
        return self._node(prefix + OPERATORS[function], *args)

    def _copysign(self, dtype: DType, magnitude: str, sign: str) -> str:
        """Opset 18 cannot read a float's bits, so a NaN in `sign` counts as positive."""
        zero, one, minus_one = (self._array(np.array(number, dtype)) for number in (0, 1, -1))
        # The reciprocal of -0 is -inf, so this sum is below zero for -0 too.
        never_zero = self._node("Add", sign, self._node("Div", one, sign))
        factor = self._node("Where", self._node("Less", never_zero, zero), minus_one, one)
        return self._node("Mul", self._node("Abs", magnitude), factor)

    def _sliced(self, name: str, axis: int, start: int, count: int, stride: int = 1) -> str:
        bounds = (start, start + count * stride, axis + 1, stride)
        return self._node("Slice", name, *(self._integers([number]) for number in bounds))

    def _take(self, table: Value, index: Value) -> str:
        if table.is_constant or index.is_constant:
            axis = 0 if table.is_constant else 1
            return self._node("Gather", self._of(table), self._of(index), axis=axis)
        rows = self._reshaped(self._of(index), (self._slots, *index.shape, 1))
        return self._node("GatherND", self._of(table), rows, batch_dims=1)

    def _reduce(self, reduce: op.Reduce, x: Value) -> str:
        axes = self._integers(axis + 1 for axis in reduce.axes)
        result = self._node(f"Reduce{reduce.kind.capitalize()}", self._of(x), axes)
        if reduce.kind == "sum" or x.dtype.kind != "f":
            return result
        # ONNX Runtime's maxima and minima skip NaN. A sum of magnitudes is NaN only if one is.
        total = self._node("ReduceL1", self._of(x), axes)
        return self._node("Where", self._node("IsNaN", total), total, result)

    def _matmul(self, a: Value, b: Value) -> str:
        # ONNX Runtime packs a weight ahead only when it is a plain matrix.
        plain = b.shape[-2:] if set(b.shape[:-2]) <= {1} else None
        return self._node("MatMul", self._of(a), self._of(b, plain))

    def _conv(self, conv: op.Conv, value: Value, x: Value, weight: Value) -> str:
        slots, groups = self._slots, conv.groups
        attrs = {"strides": conv.stride, "dilations": conv.dilation}
        if weight.is_constant:
            batch = self._reshaped(self._full(x), (slots * x.shape[0], *x.shape[1:]))
            y = self._node("Conv", batch, self._of(weight), group=groups, **attrs)
            return self._reshaped(y, (slots, *value.shape))
        # Each slot has weights of its own, so the slots become groups.
        swap = [1, 0, *range(2, x.ndim + 1)]
        batch = self._node("Transpose", self._full(x), perm=swap)
        batch = self._reshaped(batch, (x.shape[0], -1, *x.shape[2:]))
        filters = self._reshaped(self._of(weight), (-1, *weight.shape[1:]))
        y = self._node("Conv", batch, filters, group=groups * slots, **attrs)
        y = self._reshaped(y, (x.shape[0], slots, *value.shape[1:]))
        return self._node("Transpose", y, perm=swap)

    def _history(self, history: op.History, x: Value) -> str:
        axis, steps, name = history.axis, history.steps, history.name
        joined = self._node("Concat", state_names(name)[0], self._full(x), axis=axis + 1)
        self._fresh[name] = self._sliced(joined, axis, x.shape[axis], steps)
        return joined

    def _scan(self, body: op.Body, args: Sequence[Value]) -> list[str]:
        parameters, results = body.carried + body.frames, body.updated + body.emitted
        given = [self._full(arg) for arg in args[: len(parameters)]]
        outer, self._nodes = self._nodes, []
        self._names.update((parameter, self._name()) for parameter in parameters)
        self._write(body.values)
        inputs = [self._info(self._names[x], x.shape, x.dtype) for x in parameters]
        outputs = [self._named(self._name(), self._full(y), y.shape, y.dtype) for y in results]
        turn, self._nodes = helper.make_graph(self._nodes, self._name(), inputs, outputs), outer
        names = [self._name() for _ in results]
        attrs: dict[str, Any] = {"scan_input_axes": [1] * len(body.frames)}
        if body.emitted:
            attrs["scan_output_axes"] = [1] * len(body.emitted)
        attrs |= {"body": turn, "num_scan_inputs": len(body.frames)}
        outer.append(helper.make_node("Scan", given, names, f"Scan_{self._name()}", **attrs))
        return names


def _is_zero(x: Value) -> bool:
    return x.is_constant and x.size == 1 and x.dtype.name == "float32" and not x.array.any()
