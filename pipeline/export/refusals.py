"""Refuses the graphs that cannot run without Python, by the names of the nodes at fault."""

from __future__ import annotations

from hopline.errors import HoplineError
from hopline.graph.chunk_program import Exportable
from hopline.graph.definition import Declared, Definition
from hopline.graph.node import HostNode, Sink, Source
from hopline.plan.plan import Plan

_INSTEAD = {
    "onnx": "Give the model's offline form, as ONNX or PyTorch, to a `torch` node.",
    "windowed": "Make the model streamable, and put it in a `torch` node.",
    "pose": "For a source that stands still, convolve with its responses in a `torch` node.",
    "distance": "For a fixed distance, use `delay` and `gain`.",
}
_FOR_ANY_HOST_NODE = "Write it as a `torch` node or a TensorNode, or leave it out."


def _obstacle(declared: Declared) -> str | None:
    node, name = declared.node, f"{declared.where}: node '{declared.name}'"
    if isinstance(node, Source) and "audio" not in node.kinds:
        return f"{name} takes {node.kinds[0]}, and an export takes only audio."
    if isinstance(node, Sink) and not {"audio", "features"} & {*node.kinds}:
        return (
            f"{name} gives {node.kinds[0]}, and an export gives only audio or features.\n"
            "Connect a `features_out` to a port such as `vad.active`, or leave it out."
        )
    if isinstance(node, HostNode) and not isinstance(node, Exportable):
        instead = _INSTEAD.get(declared.type, _FOR_ANY_HOST_NODE)
        return f"{name} ({declared.type}) is a host node, which needs Python.\n{instead}"
    return None


def refuse_python_nodes(definition: Definition) -> None:
    """It names them all at once, and compiles nothing."""
    if obstacles := [*filter(None, map(_obstacle, definition.nodes.values()))]:
        raise HoplineError("\n".join(["this graph cannot be exported.", *obstacles]))


def refuse_what_compiling_shows(plan: Plan) -> None:
    for region in plan.regions:
        if missing := region.lowered(plan.hop).program.torch_only:
            names = " or ".join(f"'{bound.name}'" for bound in region.nodes)
            raise HoplineError(
                f"{region.nodes[0].where}: node {names} uses {', '.join(missing)}, which only "
                "torch can run.\nWrite it with the operations in docs/operations.md."
            )
        for edge in region.outputs:
            if (dtype := plan.spec(edge).dtype) not in ("float32", "complex64"):
                raise HoplineError(
                    f"{plan.nodes[edge.node].where}: node '{edge.node}' passes on {dtype}, and an "
                    "export passes only floats between its stages.\nConvert it inside the node."
                )
    specs = {name: sink.outputs["out"] for name, sink in plan.outputs.items()}
    if len({spec.rate for spec in specs.values()}) > 1:
        listed = ", ".join(f"'{name}' gives {spec}" for name, spec in specs.items())
        raise HoplineError(
            f"an export's outputs must have one rate, but {listed}.\nResample or remove some."
        )
    for name, spec in specs.items():
        if spec.dtype != "float32":
            raise HoplineError(f"'{name}' gives {spec.dtype}.\nGive it real numbers.")
