"""Runs what `torch.export` made, at any length that its operations allow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from hopline.compiler.importers.fixed_sizes import ExportedShape, FixedSizes, for_batch
from hopline.compiler.importers.interpreter import Interpreter, Unchanging, last_uses
from hopline.errors import HoplineError

# The calls that only check the inputs against those of the export.
_GUARDS = ("aten._assert", "aten.sym_constrain_range", "_guards_fn")
_OPEN_END = 2**63 - 1


def _with_autocast(
    device: str, dtype: Any, enabled: bool, _: Any, body: Callable[..., Any], *args: Any
) -> Any:
    with torch.autocast(device, dtype, enabled):
        return body(*args)


# torch's own forms of these would start its compiler.
_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": lambda _, body, *args: body(*args),
    "wrap_with_autocast": _with_autocast,
    "cond": lambda holds, then, otherwise, args: (then if holds else otherwise)(*args),
}


@dataclass(frozen=True)
class _Value:
    """Stands in an operation's arguments for an earlier result."""

    name: str


@dataclass(frozen=True)
class _Operation:
    """One call in the file, with a `_Value` for each argument that is an earlier result."""

    result: str
    layer: str
    function: Any
    args: Any
    kwargs: Any
    input_shape: ExportedShape  # of its first argument
    result_shape: ExportedShape


@dataclass(frozen=True)
class _Graph(Unchanging):
    """The file's whole function, or one that its control flow calls."""

    inputs: list[str]
    tensors: dict[str, str]  # the attribute that holds each
    bodies: dict[str, _Graph]
    operations: list[_Operation]
    finished: list[list[str]]  # after each operation
    outputs: Any


@dataclass(frozen=True)
class _Signature(Unchanging):
    """How the model's arguments and results were nested at the export."""

    inputs: pytree.TreeSpec
    outputs: pytree.TreeSpec
    input_shapes: list[ExportedShape]
    built_in: dict[int, tuple[str, Any]]  # the name and value of each argument that is no tensor


def is_fixed_export(model: Any) -> bool:
    """Whether it is the `module()` of an ExportedProgram that has no dynamic size."""
    return isinstance(model, fx.GraphModule) and not getattr(model, "range_constraints", True)


def _exported_shape(node: Any) -> ExportedShape:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(example, Tensor):
        return None
    return tuple(size if isinstance(size, int) else None for size in example.shape)


def _label(node: fx.Node) -> str:
    """With the path of the user's own layer, where the file records it."""
    layers = list(node.meta.get("nn_module_stack", {}).values())
    return f"{layers[-1][0] if layers else ''} {node.name}".strip()


def _with_values(args: Any) -> Any:
    def value_of(node: fx.Node) -> Any:
        return _Value(node.name)

    return fx.map_arg(args, value_of)


class ExportedModel(Interpreter):
    """Takes and returns what the model did before it was exported."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._graph = self._read(module)
        inputs = module.graph.find_nodes(op="placeholder")
        shapes = [_exported_shape(node) for node in inputs]
        built_in = {
            index: (node.name, node.meta["val"])
            for index, node in enumerate(inputs)
            if isinstance(node.meta.get("val"), int | float | str)
        }
        self._signature = _Signature(module._in_spec, module._out_spec, shapes, built_in)
        self.eval()

    def _read(self, module: fx.GraphModule) -> _Graph:
        tensors, bodies, operations, reads = {}, {}, [], []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                if isinstance(held, Tensor):
                    tensors[node.name] = self.hold(held)
                else:
                    bodies[node.name] = self._read(held)
            elif node.op.startswith("call") and not str(node.target).startswith(_GUARDS):
                operations.append(self._operation(node))
                reads.append([each.name for each in node.all_input_nodes])
        output = module.graph.output_node()
        finished = last_uses(reads, kept=(each.name for each in output.all_input_nodes))
        inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        return _Graph(inputs, tensors, bodies, operations, finished, _with_values(output.args[0]))

    def _operation(self, node: fx.Node) -> _Operation:
        name = getattr(node.target, "__name__", str(node.target))
        is_control_flow = getattr(node.target, "namespace", "") == "higher_order"
        if node.op != "call_function" or (is_control_flow and name not in _CONTROL_FLOW):
            raise HoplineError(
                f"the exported model uses {name}, which Hopline cannot import.\n"
                "Pass the module as it was before the export."
            )
        return _Operation(
            node.name,
            self.add_layer(_label(node)),
            _CONTROL_FLOW[name] if is_control_flow else node.target,
            _with_values(node.args),
            _with_values(node.kwargs),
            _exported_shape(node.args[0]) if node.args else None,
            _exported_shape(node),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flat_inputs(args, kwargs)
        sizes = self.sizes_for(self._signature.input_shapes, inputs)
        outputs = self._run(self._graph, sizes, *inputs)
        return pytree.tree_unflatten(pytree.tree_leaves(outputs), self._signature.outputs)

    def _flat_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Any input may come by position, since the `torch` node has no other way to pass it."""
        positional, keywords = self._signature.inputs.children()
        by_position = keywords.context[: max(len(args) - positional.num_children, 0)]
        names = [name for name in keywords.context if name not in by_position]
        inputs = pytree.tree_leaves((args, [kwargs.get(name) for name in names]))
        if set(kwargs) != set(names) or len(inputs) != len(self._graph.inputs):
            raise HoplineError(
                f"the model was exported with {positional.num_children} positional argument(s) and "
                f"the keywords {keywords.context}.\nPass it the same."
            )
        for index, (name, value) in self._signature.built_in.items():
            if inputs[index] != value:
                raise HoplineError(f"the model was exported with {name}={value!r}.\nPass that.")
        return inputs

    def _run(self, graph: _Graph, sizes: FixedSizes, *inputs: Any) -> Any:
        values = dict(zip(graph.inputs, inputs, strict=True))
        values |= {name: getattr(self, attribute) for name, attribute in graph.tensors.items()}
        for name, body in graph.bodies.items():
            values[name] = functools.partial(self._run, body, sizes)

        def filled(args: Any) -> Any:
            return fx.node.map_aggregate(
                args, lambda arg: values[arg.name] if isinstance(arg, _Value) else arg
            )

        for operation, finished in zip(graph.operations, graph.finished, strict=True):
            args, kwargs = filled(operation.args), filled(operation.kwargs)
            call = functools.partial(_call, operation, args, kwargs, sizes)
            values[operation.result] = result = self.run_layer(operation.layer, call, sizes)
            sizes.note(operation.result_shape, result)
            for name in finished:
                del values[name]
        return filled(graph.outputs)


def _call(operation: _Operation, args: Any, kwargs: Any, sizes: FixedSizes) -> Any:
    function = operation.function
    if sizes.have_changed and hasattr(function, "_schema"):
        names = [argument.name for argument in function._schema.arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        named |= _freed(function.overloadpacket.__name__, named, operation.input_shape, sizes)
        args = [named.pop(name) for name in names[: len(args)]]
        kwargs = named
    return function(*args, **kwargs)


def _freed(
    name: str, args: dict[str, Any], exported: ExportedShape, sizes: FixedSizes
) -> dict[str, Any]:
    """New values for those arguments of an ATen operation that hold sizes."""
    x = next(iter(args.values()), None)
    if isinstance(x, Tensor):
        axis = args.get("dim", 0)
        match name.removesuffix("_copy"):
            case "view" | "_unsafe_view":
                return {"size": sizes.reshaped(exported, x, args["size"])} if "size" in args else {}
            case "reshape":
                return {"shape": sizes.reshaped(exported, x, args["shape"])}
            case "unflatten" if exported:
                split = sizes.reshaped((exported[axis],), torch.empty(x.shape[axis]), args["sizes"])
                return {"sizes": split}
            case "expand":
                return {"size": sizes.expanded(exported, x, args["size"])}
            case "slice" | "slice_scatter" if args.get("end") is not None or args.get("start"):
                end = _OPEN_END if args.get("end") is None else args["end"]
                start, end = sizes.sliced(exported, x, axis, args.get("start") or 0, end)
                return {"start": start, "end": end}
            case "narrow" if args["start"] >= 0:
                start = args["start"]
                _, end = sizes.sliced(exported, x, axis, start, start + args["length"])
                return {"length": end - start}
            case "lstm" | "gru" | "rnn_tanh" | "rnn_relu" if "batch_first" in args:
                batch = x.shape[0 if args["batch_first"] else 1]
                return {"hx": pytree.tree_map(lambda state: for_batch(state, batch), args["hx"])}
            case "istft" if args.get("length"):
                return {"length": sizes.length(args["length"])}
        if name.startswith(("upsample", "_upsample", "adaptive")) and args.get("output_size"):
            return {"output_size": sizes.resized(exported, x, args["output_size"])}
    if name == "arange" and isinstance(args["end"], int):
        start = args.get("start", 0)
        return {"end": start + sizes.size(args["end"] - start)}
    return {
        key: [sizes.size(size) for size in args[key]]
        for key in ("size", "repeats", "output_size")
        if isinstance(args.get(key), list)
    }
