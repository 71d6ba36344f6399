"""Writes a Program as an ONNX model, with state as explicit inputs and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hopline.errors import HoplineError
from hopline.program.program import Program
from hopline.program.value import BOOL, INT, POINTWISE, DType, Shape, Value

OPSET, IR_VERSION = 18, 9
_RENAMED = {
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "quotient": "Div",
    "rounded_mul": "Mul",
}


def output_name(index: int) -> str:
    return f"output{index}"


def state_names(name: str) -> tuple[str, str]:
    """What a piece of state is called going in, and coming out."""
    return f"state/{name}", f"next/{name}"


def to_onnx(program: Program, slots: int, pausable: bool = False) -> onnx.ModelProto:
    """A `pausable` model also takes the `active` mask."""
    return _Writer(program, slots).model(pausable)


class _Writer:
    def __init__(self, program: Program, slots: int) -> None:
        self._program, self._slots = program, slots
        self._nodes: list[onnx.NodeProto] = []
        self._initialisers: list[onnx.TensorProto] = []
        self._names: dict[Value, Any] = {}
        self._constants: dict[tuple[Value, Shape], str] = {}
        self._fresh: dict[str, str] = {}
        self._numbers = itertools.count()

    def model(self, pausable: bool) -> onnx.ModelProto:
        program = self._program
        self._write(program.values)
        self._fresh |= {s.attrs["name"]: self._full(new) for s, new in program.updates.items()}
        inputs = [self._info(name, x.shape, x.dtype) for name, x in program.inputs.items()]
        outputs = [
            self._named(output_name(index), self._full(y), y.shape, y.dtype)
            for index, y in enumerate(program.outputs)
        ]
        if pausable:
            inputs.append(self._info("active", (), BOOL))
        for name, (shape, dtype) in program.state.items():
            (old, new), fresh = state_names(name), self._fresh[name]
            if pausable:
                active = self._reshaped("active", (self._slots, *[1] * len(shape)))
                fresh = self._select(dtype, active, fresh, old)
            inputs.append(self._info(old, shape, dtype))
            outputs.append(self._named(new, fresh, shape, dtype))
        graph = helper.make_graph(self._nodes, "hopline", inputs, outputs, self._initialisers)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="hopline"
        )

    def _write(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.op in POINTWISE:
                self._names[value] = self._pointwise(value)
            elif not value.is_constant:
                self._names[value] = getattr(self, f"_{value.op}")(value, *value.args)

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def _node(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = self._name()
        # Before 1.22, ONNX Runtime's optimiser fails on nodes that have no name of their own.
        self._nodes.append(helper.make_node(op, inputs, [name], f"{op}_{name}", **attrs))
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
            return self._names[value]  # type: ignore[no-any-return]
        key = (value, value.shape if shape is None else shape)
        if key not in self._constants:
            self._constants[key] = self._array(value.array.reshape(key[1]))
        return self._constants[key]

    def _full(self, value: Value) -> str:
        if not value.is_constant:
            return self._of(value)
        return self._node("Expand", self._of(value), self._integers((self._slots, *value.shape)))

    def _reshaped(self, name: str, shape: Sequence[int]) -> str:
        return self._node("Reshape", name, self._integers(shape))

    def _converted(self, name: str, dtype: DType) -> str:
        return self._node("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _select(self, dtype: DType, mask: str, *choices: str) -> str:
        if dtype != BOOL:
            return self._node("Where", mask, *choices)
        numbers = (self._converted(choice, INT) for choice in choices)
        return self._converted(self._node("Where", mask, *numbers), BOOL)

    def _pointwise(self, value: Value) -> str:
        if value.op == "shift":  # ONNX shifts only unsigned integers
            return self._node("Div", self._of(value.args[0]), self._array(2 ** value.args[1].array))
        if value.op == "max" and value.dtype.kind == "f" and _is_zero(value.args[1]):
            return self._node("Relu", self._of(value.args[0]))  # which fuses into a product
        args = [self._of(arg) for arg in value.args]
        if value.op == "where":
            return self._select(value.dtype, *args)
        prefix = "Bitwise" if value.op in ("and", "or", "xor") and value.dtype == INT else ""
        return self._node(prefix + _RENAMED.get(value.op, value.op.capitalize()), *args)

    def _input(self, value: Value) -> str:
        return str(value.attrs["name"])

    def _state(self, value: Value) -> str:
        return state_names(value.attrs["name"])[0]

    def _cast(self, value: Value, x: Value) -> str:
        return self._converted(self._of(x), value.dtype)

    def _reshape(self, value: Value, x: Value) -> str:
        return self._reshaped(self._of(x), (self._slots, *value.shape))

    def _transpose(self, value: Value, x: Value) -> str:
        order = [0, *(axis + 1 for axis in value.attrs["order"])]
        return self._node("Transpose", self._of(x), perm=order)

    def _sliced(self, name: str, axis: int, start: int, count: int, step: int = 1) -> str:
        bounds = (start, start + count * step, axis + 1, step)
        return self._node("Slice", name, *(self._integers([number]) for number in bounds))

    def _slice(self, value: Value, x: Value) -> str:
        axis, start, step = (value.attrs[name] for name in ("axis", "start", "step"))
        return self._sliced(self._of(x), axis, start, value.shape[axis], step)

    def _broadcast(self, value: Value, x: Value) -> str:
        return self._node("Expand", self._of(x), self._integers((self._slots, *value.shape)))

    def _concat(self, value: Value, *parts: Value) -> str:
        return self._node("Concat", *map(self._full, parts), axis=value.attrs["axis"] + 1)

    def _take(self, value: Value, table: Value, index: Value) -> str:
        if table.is_constant or index.is_constant:
            axis = 0 if table.is_constant else 1
            return self._node("Gather", self._of(table), self._of(index), axis=axis)
        rows = self._reshaped(self._of(index), (self._slots, *index.shape, 1))
        return self._node("GatherND", self._of(table), rows, batch_dims=1)

    def _reduce(self, value: Value, x: Value) -> str:
        axes = self._integers(axis + 1 for axis in value.attrs["axes"])
        result = self._node(f"Reduce{value.attrs['kind'].capitalize()}", self._of(x), axes)
        if value.attrs["kind"] == "sum" or x.dtype.kind != "f":
            return result
        # ONNX Runtime's maxima and minima skip NaN. A sum of magnitudes is NaN only if one is.
        total = self._node("ReduceL1", self._of(x), axes)
        return self._node("Where", self._node("IsNaN", total), total, result)

    def _matmul(self, value: Value, a: Value, b: Value) -> str:
        # ONNX Runtime packs a weight ahead only when it is a plain matrix.
        plain = b.shape[-2:] if set(b.shape[:-2]) <= {1} else None
        return self._node("MatMul", self._of(a), self._of(b, plain))

    def _conv(self, value: Value, x: Value, weight: Value) -> str:
        slots, groups = self._slots, value.attrs["groups"]
        attrs = {"strides": value.attrs["stride"], "dilations": value.attrs["dilation"]}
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

    def _history(self, value: Value, x: Value) -> str:
        axis, steps, name = (value.attrs[key] for key in ("axis", "steps", "name"))
        joined = self._node("Concat", state_names(name)[0], self._full(x), axis=axis + 1)
        self._fresh[name] = self._sliced(joined, axis, x.shape[axis], steps)
        return joined

    def _scan(self, value: Value, *args: Value) -> list[str]:
        body = value.attrs["body"]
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

    def _result(self, value: Value, loop: Value) -> str:
        return str(self._names[loop][value.attrs["index"]])

    def _torch(self, value: Value, *args: Value) -> str:
        raise HoplineError(
            f"ONNX has no form of {value.attrs['operation']}.\n"
            "Write it with operations that the manual lists, or run on the torch backend."
        )


def _is_zero(x: Value) -> bool:
    return x.is_constant and x.size == 1 and x.dtype.name == "float32" and not x.array.any()
