"""Neighbouring tensor nodes as one offline module, and its compilation. This needs torch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hopline import progress
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.compiler import verification
from hopline.compiler.analysis import Analysis
from hopline.compiler.compilation import Compilation
from hopline.compiler.options import Options
from hopline.compiler.rules import COMPLEX_RULES, RULES
from hopline.compiler.tracing.probes import Probes
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.compiler.weights import traced_weights, weight_records
from hopline.errors import HoplineError, NotStreamable
from hopline.graph.definition import Edge
from hopline.graph.node import Specs, TensorNode
from hopline.graph.spec import Spec, unit_rate
from hopline.primitives import extend_to_longest, mark
from hopline.program.streaming import StreamingProgram
from hopline.program.value import BYTE, Array
from hopline.program.weight_recipe import TracedWeights, WeightRecipe
from hopline.runtime import replay

if TYPE_CHECKING:
    from hopline.plan.bound import BoundNode

_EXAMPLE_SECONDS, _EXAMPLE_FRAMES = Fraction(1, 10), 4
_EDGE_DTYPES = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float64), torch.float32),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), torch.int64),
    torch.complex128: torch.complex64,
}


class _Function(nn.Module):
    """A plain function that a node has built, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def _module(node: TensorNode, inputs: Specs) -> nn.Module:
    module = node.build(inputs)
    return module if isinstance(module, nn.Module) else _Function(module)


def _call(module: nn.Module, signals: list[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
    if len(specs) > 1 and len({spec.rate for spec in specs}) == 1:
        signals = extend_to_longest(signals)
    result = module(*signals)
    results = result.values() if isinstance(result, dict) else result
    return [_on_edge(y) for y in ([result] if isinstance(result, Tensor) else results)]


def _on_edge(x: Tensor) -> Tensor:
    """Between nodes, floats have 32 bits and integers 64, whether or not the nodes are fused."""
    return x.to(_EDGE_DTYPES.get(x.dtype, x.dtype))


class Composite(nn.Module):
    """A region's nodes as one offline module. Submodules and their state take the nodes' names."""

    def __init__(
        self, nodes: Sequence[BoundNode], inputs: Sequence[Edge], outputs: Sequence[Edge]
    ) -> None:
        super().__init__()
        self._wiring = [
            (b.name, list(b.sources.values()), b.source_specs, list(b.outputs)) for b in nodes
        ]
        self._inputs, self._outputs = inputs, outputs
        for bound in nodes:
            assert isinstance(bound.node, TensorNode)
            with bound.blamed():
                self._modules[bound.name] = _module(bound.node, bound.inputs)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        signals = dict(zip(self._inputs, inputs, strict=True))
        for name, sources, specs, ports in self._wiring:
            module = self._modules[name]
            assert module is not None
            # Copies, since a module may write to its input while another node still reads it.
            results = _call(module, [signals[edge].clone() for edge in sources], specs)
            for port, result in zip(ports, results, strict=True):
                signals[Edge(name, port)] = mark(result, f"{name}.{port}")
        return [signals[edge] for edge in self._outputs]


def region_compilation(
    module: Composite,
    specs: Sequence[Spec],
    nodes: Sequence[BoundNode],
    as_version_1: bool,
    as_bytes: Sequence[tuple[str, int]],
) -> Compilation:
    """Each node keeps its own options, so that fusing changes no result."""
    rate, own, probe_units = unit_rate(specs), {}, [0]
    for bound in nodes:
        assert isinstance(bound.node, TensorNode)
        own[bound.name] = options = Options(**bound.node.compiler_options())
        seconds = (options.probe_steps or 0) / unit_rate(bound.source_specs)
        probe_units.append(math.ceil(seconds * rate))
    options = Options(
        probe_steps=max(probe_units) or None,
        as_version_1=as_version_1,
        as_bytes=tuple(as_bytes),
        by_node=own,
    )
    return Compilation(_with_example(module, specs), options)


def _with_example(module: nn.Module, specs: Sequence[Spec]) -> TracedModel:
    rate = unit_rate(specs)
    units = 2 ** math.ceil(math.log2(max(float(rate * _EXAMPLE_SECONDS), 16)))
    units = _EXAMPLE_FRAMES if any(len(spec.shape) > 2 for spec in specs) else units
    example = tuple(
        torch.zeros(
            (*spec.shape, int(units * spec.rate / rate)),
            dtype=torch.float32 if spec.kind == "video" else getattr(torch, spec.dtype),
        )
        for spec in specs
    )
    return TracedModel(module, example, -1)


def retrace(
    module: Composite, specs: Sequence[Spec], lengths: Sequence[int], signals: Sequence[Array]
) -> tuple[TracedWeights, dict[str, tuple[float, ...]], list[Array]]:
    """Only traces the module. Gives its weights, their records, and its outputs for the signals."""
    model = _with_example(module, specs)
    probes = Probes(model, {*RULES, *COMPLEX_RULES}, {})
    for units in lengths:
        probes.probe(units)
    given = [torch.from_numpy(x) / 255 if x.dtype == BYTE else torch.from_numpy(x) for x in signals]
    outputs = [replay.by_step(y.resolve_conj().numpy(), -1) for y in model.offline(given)]
    return traced_weights(probes), weight_records(probes), outputs


def with_recipe(analysis: Analysis, streaming: StreamingProgram) -> StreamingProgram:
    """Adds how its constants were made from the weights, which `load_weights` needs."""
    checked_length = verification.probe_units(analysis, streaming)
    recipe = WeightRecipe.of(streaming.program, traced_weights(analysis.probes), checked_length)
    return replace(streaming, program=recipe.marked(streaming.program), recipe=recipe)


def check(
    analysis: Analysis, streaming: StreamingProgram, start: Callable[[], Executor]
) -> replay.Expected:
    """Raises unless the executor that `start` gives makes the offline output, on noise."""
    draw = functools.partial(replay.noise, streaming)
    return verification.verify(analysis, streaming, start, draw)


def first_check(analysis: Analysis, streaming: StreamingProgram) -> tuple[replay.Expected, str]:
    """Raises unless the Program gives the offline output. Also names the backend that did.

    That is the CPU's if it can be, since it is the quickest, and is usually wanted next.
    """

    def on(backend: str) -> tuple[replay.Expected, str]:
        return check(analysis, streaming, lambda: choice.start(backend, streaming.program)), backend

    if not streaming.program.torch_only:
        # The reference backend then tells whether the model is at fault, or the machine code.
        with contextlib.suppress(NotStreamable):
            return on("native")
    return on("torch")


def _most_alike(inputs: Sequence[Spec], rate: Fraction, is_picture: bool) -> Spec:
    """The input that an output takes its kind, its framing and its colours from."""

    def likeness(spec: Spec) -> tuple[bool, ...]:
        is_sound = spec.kind == "audio" or spec.framing is not None
        return (spec.kind == "video") == is_picture, spec.rate == rate, is_sound

    return max(inputs, key=likeness)


def traced_specs(node: TensorNode, inputs: Specs) -> Specs:
    specs = [spec for port, spec in inputs.items() if port not in node.references]
    with progress.compiling(node.name):
        model = _with_example(_module(node, inputs), specs)
        options = Options(**node.compiler_options())
        compilation = Compilation(model, options, borrows_weights=True)  # no Program is kept
        return compilation.cached(f"specs {specs}", lambda: _output_specs(compilation, specs))


def _output_specs(compilation: Compilation, specs: Sequence[Spec]) -> Specs:
    analysis = compilation.analysis
    streaming = analysis.lower(analysis.hop)
    layout = analysis.model.output_layout
    names = (
        layout.context
        if layout.type is dict
        else ["out", *map(str, range(1, len(streaming.outputs)))]
    )
    found = {}
    for name, port in zip(names, streaming.outputs, strict=True):
        if port.axis != len(port.shape) - 1 or len(port.shape) < 2:
            raise HoplineError(
                "gives an output that is not (channels, ..., time).\n"
                "Transpose it, or set its layout."
            )
        rate = unit_rate(specs) * port.steps / streaming.hop
        lead = _most_alike(specs, rate, is_picture=len(port.shape) == 4)
        is_audio = (
            len(port.shape) == 2 and (lead.kind == "audio" or rate > lead.rate) and rate >= 1000
        )
        kind = "spectrum" if port.dtype.kind == "c" else "audio" if is_audio else "features"
        framing = lead.framing if rate == lead.rate else None
        speakers = lead.speakers if port.shape[0] == lead.shape[0] else None
        dtype = {"f": "float32", "c": "complex64"}.get(port.dtype.kind, port.dtype.name)
        found[name] = Spec(kind, rate, port.shape[:-1], dtype, framing=framing, speakers=speakers)
        if lead.kind == "video" and len(port.shape) == 4 and port.shape[0] == 3:
            found[name] = lead.but(rate=rate, shape=port.shape[:-1])
    return found
