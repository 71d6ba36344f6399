"""Reads an ONNX file into an `OnnxModel`, and works out once whatever is constant."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
from torch import Tensor, nn

from hopline.compiler.importers.fixed_sizes import ExportedShape, FixedSizes
from hopline.compiler.importers.interpreter import last_uses
from hopline.compiler.importers.onnx import cutting
from hopline.compiler.importers.onnx.model import Input, OnnxModel, evaluate, takes_call
from hopline.compiler.importers.onnx.registry import OPERATORS, Call, Graph, Node, torch_dtype
from hopline.errors import HoplineError

_STANDARD_DOMAINS = ("", "ai.onnx")
_READ_ONLY_SHAPES = ("Shape", "Size")


def load_onnx(path: Path, inputs: list[str] | None, outputs: list[str] | None) -> OnnxModel:
    proto = _parse(path, with_types=inputs is not None)
    inputs, outputs = cutting.cut(proto.graph, inputs, outputs)
    nodes = cutting.needed_nodes(proto.graph, inputs, outputs)
    if lacking := sorted(set(_lacking_operators(nodes))):
        raise HoplineError(
            f"{path} uses operators that Hopline cannot import: {', '.join(lacking)}.\n"
            "Use the file as it was before any optimising or quantising, or leave them out with "
            "inputs and outputs."
        )
    try:
        return _Reader(proto, path).read(inputs, outputs)
    except onnx.checker.ValidationError as error:
        raise HoplineError(
            f"cannot read the weights that {path} keeps in another file: {error}\n"
            "Put that file in the same folder."
        ) from error
    except (RuntimeError, ValueError, LookupError) as error:
        raise HoplineError(f"cannot import {path}: {error}.\nExport the model again.") from error


def _parse(path: Path, with_types: bool) -> ModelProto:
    """With its functions inlined, and if asked, the types and shapes of its inner tensors."""
    content = path.read_bytes()
    try:
        proto = onnx.load_model_from_string(content)
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        if with_types:
            proto = onnx.shape_inference.infer_shapes(proto)
        if not proto.graph.output:
            raise ValueError("it has no outputs")
    except Exception as error:  # protobuf and onnx raise many kinds
        raise HoplineError(
            f"{path} is not an ONNX model, or is damaged: {error}\n"
            "Download or export it again. A file of a few lines is only a Git LFS pointer."
        ) from error
    return proto


def _lacking_operators(nodes: Iterable[NodeProto]) -> Iterator[str]:
    """An attribute that we do not know could change the result, so it counts as lacking too."""
    for node in nodes:
        if node.domain not in _STANDARD_DOMAINS:
            yield f"{node.domain}.{node.op_type}"
        elif node.op_type not in OPERATORS:
            yield node.op_type
        else:
            signature = inspect.signature(OPERATORS[node.op_type])
            names = [attribute.name for attribute in node.attribute]
            if unknown := [name for name in names if name not in signature.parameters]:
                yield f"{node.op_type} with {' and '.join(unknown)}"
                continue
            if takes_call(node.op_type):
                names.append("call")
            try:
                signature.bind(*node.input, **dict.fromkeys(names))
            except TypeError:
                yield f"{node.op_type} with {len(node.input)} inputs"
        for graph in cutting.inner_graphs(node):
            yield from _lacking_operators(graph.node)


def _shape(kind: TypeProto | None) -> ExportedShape:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.tensor_type.shape.dim)


class _Reader:
    """Builds an `OnnxModel` from a parsed file."""

    def __init__(self, proto: ModelProto, path: Path) -> None:
        self._proto = proto
        self._path = path
        self._model = OnnxModel()
        graph = proto.graph
        self._types = {
            each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)
        }
        versions = (each.version for each in proto.opset_import if each.domain in _STANDARD_DOMAINS)
        self._opset = max(versions, default=1)

    def read(self, inputs: list[str], outputs: list[str]) -> OnnxModel:
        self._model.inputs = [self._input(name) for name in inputs]
        self._model.graph = self._graph(self._proto.graph, inputs, outputs, ChainMap(), set(inputs))
        self._model.record_shapes()
        return self._model.eval()

    def _input(self, name: str) -> Input:
        kind = self._types.get(name)
        code = kind.tensor_type.elem_type if kind else 0
        return Input(name, _shape(kind), torch_dtype(code) if code else None)

    def _graph(
        self,
        proto: GraphProto,
        inputs: list[str],
        outputs: list[str],
        outer_constants: ChainMap[str, Any],
        signals: set[str],
    ) -> Graph:
        """`signals` names the tensors that depend on the values of the model's inputs."""
        protos = cutting.needed_nodes(proto, inputs, outputs)
        wanted = {*outputs, *(name for each in protos for name in cutting.reads(each))}
        wanted -= set(inputs)
        # None marks an input that hides a constant of the same name in a graph around this one.
        constants = outer_constants.new_child(dict.fromkeys(inputs))
        constants.update({x.name: self._tensor(x) for x in proto.initializer if x.name in wanted})
        nodes, reads = [], []
        for each in protos:
            node = self._node(each, wanted, constants, signals)
            read = list(cutting.reads(each))
            if (results := self._folded(each, node, constants)) is not None:
                constants.update(results)
                continue
            if node.operator not in _READ_ONLY_SHAPES and not signals.isdisjoint(read):
                signals.update(node.outputs)
            label = f"{node.operator} {next(filter(None, node.outputs))}"
            node.layer = self._model.add_layer(label)
            nodes.append(node)
            reads.append(read)
        used = {*outputs, *(name for read in reads for name in read)}
        held = {
            name: self._model.hold(nn.Parameter(tensor, requires_grad=False))
            for name, tensor in constants.maps[0].items()
            if name in used and tensor is not None
        }
        return Graph(inputs, outputs, held, nodes, last_uses(reads, kept=outputs))

    def _node(
        self, proto: NodeProto, wanted: set[str], constants: ChainMap[str, Any], signals: set[str]
    ) -> Node:
        attributes = {}
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                inputs = [each.name for each in attribute.g.input]
                outputs = [each.name for each in attribute.g.output]
                # A Loop's first two inputs count its turns, and say whether to go on.
                carried = inputs[2:] if proto.op_type == "Loop" else inputs
                value = self._graph(attribute.g, inputs, outputs, constants, {*signals, *carried})
            else:
                value = self._attribute(attribute)
            attributes[attribute.name] = value
        return Node(
            proto.op_type,
            list(proto.input),
            [name if name in wanted else "" for name in proto.output],
            attributes,
            self._opset,
            [constants.get(name) is not None for name in proto.input],
            [name in signals for name in proto.input],
        )

    def _folded(
        self, proto: NodeProto, node: Node, constants: ChainMap[str, Any]
    ) -> dict[str, Tensor] | None:
        """The node's outputs, if they are tensors that are the same in every run."""
        varies = any(constants.get(name) is None for name in filter(None, node.inputs))
        if varies or node.operator.startswith("Random") or cutting.inner_graphs(proto):
            return None
        call = Call(node, FixedSizes([], [], set()), run=lambda *_: [])
        results = evaluate(call, [constants.get(name) for name in node.inputs])
        return results if all(isinstance(y, Tensor) for y in results.values()) else None

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        if attribute.type == AttributeProto.STRING:
            return value.decode()
        return self._tensor(value) if attribute.type == AttributeProto.TENSOR else value

    def _folder_of(self, proto: TensorProto) -> Path:
        """Where to read its values from, if they are in another file.

        onnx follows no link, which could lead to any file. But a model hub's cache links a model
        and its weights to two files in one folder, and then we point the tensor at the real one.
        """
        folder, real_folder = self._path.parent, self._path.resolve().parent
        for entry in proto.external_data:
            if entry.key == "location" and (folder / entry.value).resolve().parent == real_folder:
                entry.value = (folder / entry.value).resolve().name
                return real_folder
        return folder

    def _tensor(self, proto: TensorProto) -> Tensor:
        dtype = torch_dtype(proto.data_type)
        array = onnx.numpy_helper.to_array(proto, str(self._folder_of(proto)))
        return torch.from_numpy(array.astype(torch.empty(0, dtype=dtype).numpy().dtype))
