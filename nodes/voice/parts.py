"""Finds the three parts of a Piper voice in its ONNX graph.

A voice is a VITS model. Its *encoder* reads a whole phrase, gives each phoneme a number of frames,
and draws a latent for each frame. Its *flow* and its *decoder* are convolutions over those frames,
so they can stream. Exporters name tensors as they please, so we go by the operators alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from hopline.compiler.importers.onnx.cutting import model_inputs, needed_nodes, reads

_INPUTS = {"input", "input_lengths", "scales"}


class NotAVoice(Exception):
    """Says what the graph lacks."""


@dataclass(frozen=True)
class Cut:
    """The tensors around a part that streams."""

    frames: str
    conditions: list[str]
    """What else it reads from the encoder: a mask over the frames, and who is speaking."""
    output: str


@dataclass(frozen=True)
class Parts:
    durations: str
    """The tensor with the number of frames of each phoneme."""
    flow: Cut
    decoder: Cut
    timed: set[str]
    """The tensors that have a step for each frame. Other conditions hold for a whole phrase."""


def _downstream(graph: GraphProto, tensors: Iterable[str]) -> set[str]:
    reached = set(tensors)
    for node in graph.node:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.output)
    return reached


def _first(
    nodes: Iterable[NodeProto], operator: str, among: Collection[str], role: str
) -> NodeProto:
    for node in nodes:
        if node.op_type == operator and node.output[0] in among:
            return node
    raise NotAVoice(f"it has no {operator} {role}")


def _cut(graph: GraphProto, frames: str, output: str) -> Cut:
    inside, variable = _downstream(graph, [frames]), _downstream(graph, model_inputs(graph))
    nodes = [node for node in needed_nodes(graph, [frames], [output]) if node.output[0] in inside]
    conditions = (x for node in nodes for x in reads(node) if x in variable and x not in inside)
    return Cut(frames, list(dict.fromkeys(conditions)), output)


def find_parts(graph: GraphProto) -> Parts:
    if (inputs := set(model_inputs(graph))) - {"sid"} != _INPUTS:
        raise NotAVoice(f"its inputs are {sorted(inputs)}, and not {sorted(_INPUTS)}")
    sound = graph.output[0].name
    nodes = needed_nodes(graph, [], [sound])
    durations = _first(nodes, "Ceil", _downstream(graph, ["scales"]), "for durations").output[0]
    timed = _downstream(graph, [durations])
    noise = _first(nodes, "RandomNormalLike", timed, "that draws the latent")
    latent = _first(nodes, "Add", _downstream(graph, noise.output), "after its noise").output[0]
    streamed = _downstream(graph, [latent])
    upsampler = _first(nodes, "ConvTranspose", streamed, "in its decoder")
    before = reversed(needed_nodes(graph, [latent], [upsampler.input[0]]))
    middle = _first(before, "Conv", streamed, "at the start of its decoder").input[0]
    return Parts(durations, _cut(graph, latent, middle), _cut(graph, middle, sound), timed)


def with_given_noise(model: ModelProto, outputs: list[str]) -> tuple[bytes, list[str]]:
    """What computes these outputs, with an input in place of each draw of noise, and their names.

    Such an input is a row of any length, which is repeated to fill the shape that was drawn.
    """
    graph, noises, nodes = model.graph, list[str](), list[NodeProto]()
    for node in needed_nodes(graph, [], outputs):
        if node.op_type == "RandomNormalLike":
            noises.append(f"hopline/noise{len(noises)}")
            nodes += _repeating(noises[-1], node.input[0], node.output[0])
        else:
            nodes.append(node)
    read = {name for node in nodes for name in reads(node)}
    inputs = [each for each in graph.input if each.name in model_inputs(graph)]
    inputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in noises]
    weights = [tensor for tensor in graph.initializer if tensor.name in read]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    part = helper.make_model(
        helper.make_graph(nodes, graph.name, inputs, results, weights),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, 4),  # before that, weights had to be inputs too
    )
    return part.SerializeToString(), noises


def _repeating(row: str, like: str, result: str) -> list[NodeProto]:
    def node(operator: str, *inputs: str, **attributes: TensorProto) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{row}/{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def integer(value: int) -> str:
        return node("Constant", value=helper.make_tensor("", TensorProto.INT64, [], [value]))

    nodes: list[NodeProto] = []
    positions = node("Range", integer(0), node("Size", like), integer(1))
    values = node("Gather", row, node("Mod", positions, node("Size", row)))
    shape = node("Shape", like)
    return [*nodes, helper.make_node("Reshape", [values, shape], [result])]
