"""Trains a user's velocity network where it stands: in the `flow` node of their graph.

The nodes before it turn a damaged clip into the network's conditions, and a clean clip into the
end of the path. The nodes after it turn a solved path back into sound or pictures.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import hopline
from hopline.errors import HoplineError, suggest
from hopline.graph import reader
from hopline.graph.definition import Edge
from hopline.graph.node import Sink, Source, TensorNode
from hopline.graph.spec import Spec
from hopline.models.flow.generator import Generator
from hopline.models.flow.solvers import SOLVERS
from hopline.nodes.flow import Flow
from hopline.plan.bound import BoundNode, bind
from hopline.plan.composite import Composite
from hopline.tools.train.pairs import REPAIRS, BorrowedTask, Pairs
from hopline.tools.train.tableau import Solver

_TASKS = (*REPAIRS, "rephase", "vocode", "video-denoise")
_UNCONDITIONAL_SHARE = 0.1  # of the clips, for a network that will run with guidance
_MOST_TARGET_ERROR = 0.1  # of the clean clip's power


class _Arguments(nn.Module):
    """Stands in for a network, to collect tensors in the layout that the node gives it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, ...]] = []

    def forward(self, x: Tensor, _: Tensor, *conditions: Tensor) -> Tensor:
        self.calls.append((x, *conditions))
        return x


def _are_alike(one: Spec, other: Spec) -> bool:
    return (one.kind, one.rate, one.shape) == (other.kind, other.rate, other.shape)


def _flow_name(path: Path) -> str:
    nodes = reader.read(path).nodes.items()
    names = [name for name, node in nodes if node.type_name == "flow" and "velocity" in node.params]
    if len(names) != 1:
        raise HoplineError(
            f"{path.name} has {len(names)} `flow` nodes with a `velocity`.\n"
            "Give a graph that has one, outside any include."
        )
    return names[0]


class GraphAroundFlow(nn.Module):
    """A graph's offline form, in three parts: before its flow node, that node, and after it."""

    def __init__(self, graph: str, weights: Path | None, task: BorrowedTask) -> None:
        """The network starts from `weights`, whichever the graph itself names."""
        super().__init__()
        task.require_one_of(_TASKS, "your own flow")
        name = _flow_name(path := reader.find(graph))
        loaded = hopline.load(path, **{f"{name}.weights": weights and str(weights)})
        if len(loaded.inputs) != 1 or len(loaded.outputs) != 1:
            raise HoplineError(f"{path.name} has several inputs or outputs.\nLeave one of each.")
        nodes = bind(loaded.definition, {loaded.inputs[0]: task.spec})
        self.bound, self._output = nodes[name], nodes[loaded.outputs[0]].sources["in"]
        assert isinstance(self.bound.node, Flow)
        self.node = self.bound.node
        if self.node.block:
            raise HoplineError(
                f"'{name}' solves a block at a time, which `hopline train` does not teach.\n"
                "Train its network yourself, with a time for each step, and give it as `weights`."
            )
        if not _are_alike(nodes[loaded.outputs[0]].inputs["in"], task.spec):
            raise HoplineError(f"{path.name} does not give what it takes.\nMake the two alike.")

        before, after = _split(list(nodes.values()), self.bound)
        given = nodes[loaded.inputs[0]].edges
        self._edges = [*given, *(edge for each in before for edge in each.edges)]
        self._specs = {edge: nodes[edge.node].outputs[edge.port] for edge in self._edges}
        self._before = Composite(before, given, self._edges)
        self._after = Composite(after, [*self._edges, *self.bound.edges], [self._output])
        with self.bound.blamed():
            self.network = self.node.network()
        if not list(self.network.parameters()):
            raise HoplineError(f"{self.node.velocity} has no weights to train.\nGive it layers.")

    def signals(self, clip: Tensor) -> dict[Edge, Tensor]:
        """All that does not depend on the flow."""
        return dict(zip(self._edges, self._before(clip), strict=True))

    def conditions(self, signals: dict[Edge, Tensor]) -> list[Tensor]:
        return [signals[edge] for edge in self.bound.sources.values()]

    def output(self, signals: dict[Edge, Tensor], end: Tensor) -> Tensor:
        """What the graph gives if the path ends at `end`."""
        length = signals[self._edges[0]].shape[-1]
        made: Tensor = self._after(*signals.values(), end)[0][..., :length]
        return made

    def flow_with(self, network: nn.Module, **settings: object) -> nn.Module:
        """The node's offline form around that network, with one Euler step."""
        changes = {"args": None, "weights": None, "solver": "euler", "steps": 1} | settings
        module = replace(self.node, velocity=network, **changes).build(self.bound.inputs)  # type: ignore[arg-type]
        assert isinstance(module, nn.Module)
        return module

    def target(self, clean: Tensor, named: str | None) -> Edge:
        """The edge whose signal, put in place of the flow's, gives the clean clip back."""
        made = self.bound.outputs["out"]
        alike = {e.node: e for e, spec in self._specs.items() if _are_alike(spec, made)}
        if named:
            if named not in alike:
                problem = f"no node '{named}' gives {made.form}, as '{self.bound.name}' does."
                raise HoplineError(f"{problem}\n{suggest(named, alike)}")
            return alike[named]
        signals = self.signals(clean)

        def error(edge: Edge) -> float:
            wrong = self.output(signals, signals[edge]) - clean
            return float(wrong.square().sum() / clean.square().sum())

        if not alike or error(best := min(alike.values(), key=error)) > _MOST_TARGET_ERROR:
            raise HoplineError(
                f"no node gives what '{self.bound.name}' should make of a clean input.\n"
                "Add one that the nodes after the flow would turn back into that input, "
                "or name it with --target."
            )
        return best


def _split(nodes: list[BoundNode], flow: BoundNode) -> tuple[list[BoundNode], list[BoundNode]]:
    """The nodes that do not depend on the flow, and those that do."""
    before, after, dependent = list[BoundNode](), list[BoundNode](), {flow.name}
    for each in nodes:
        if each is flow or each.left_out or isinstance(each.node, Source | Sink):
            continue
        if not isinstance(each.node, TensorNode):
            fix = "Give its rate as --rate." if each.type == "resample" else "Train without it."
            raise HoplineError(f"{each.where}: node '{each.name}' cannot run in training.\n{fix}")
        if any(edge.node in dependent for edge in each.sources.values()):
            dependent.add(each.name)
            after.append(each)
        else:
            before.append(each)
    return before, after


class OwnFlowLosses:
    """Each method draws a batch, and gives the loss of one way to use the network."""

    def __init__(
        self, graph: GraphAroundFlow, pairs: Pairs, batch: int, target: str | None
    ) -> None:
        self._graph, self._pairs, self._batch, self._named = graph, pairs, batch, target
        self._arguments = _Arguments()
        self._stand_in = graph.flow_with(self._arguments, guidance=1.0).get_submodule("solver")
        self._flow = graph.flow_with(graph.network)
        self._generator = next(x for x in self._flow.modules() if isinstance(x, Generator))
        if self._generator.batch_axis is None:
            raise HoplineError("a network trains on a batch of clips.\nPut a B in its layout.")
        self._batch_axis = self._generator.batch_axis
        # One solve now finds a network that does not fit its node, and says how.
        self.trial(np.random.default_rng(0), [(SOLVERS["euler"], 1)])

    @functools.cached_property
    def _target(self) -> Edge:
        # Always on the same clips, so that a resumed run finds the same edge.
        with torch.random.fork_rng():
            _, clean = self._pairs.draw(np.random.default_rng(0), self._batch)
        return self._graph.target(max(clean, key=lambda clip: float(clip.std())), self._named)

    @torch.no_grad()
    def _ends_and_conditions(self, rng: np.random.Generator) -> list[Tensor]:
        """For a batch, in the network's layout."""
        graph, (damaged, clean) = self._graph, self._pairs.draw(rng, self._batch)
        self._arguments.calls.clear()
        for given, wanted in zip(damaged, clean, strict=True):
            end = graph.signals(wanted)[self._target]
            self._stand_in(end, *graph.conditions(graph.signals(given)))
        columns = zip(*self._arguments.calls, strict=True)
        return [torch.cat(column, self._batch_axis) for column in columns]

    def _for_each_clip(self, values: Tensor, like: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (like.ndim - 1)).movedim(0, self._batch_axis)

    def matching(self, rng: np.random.Generator) -> Tensor:
        """Flow matching, from a random point on the straight path between a start and its end."""
        node, (end, *conditions) = self._graph.node, self._ends_and_conditions(rng)
        start = node.sigma * torch.randn_like(end)
        if node.noise_shape is None:
            start = start + conditions[0]
        count = end.shape[self._batch_axis]
        time = ((torch.randperm(count) + torch.rand(count)) / count).to(end.device)
        if node.guidance != 1:
            is_kept = torch.rand_like(time) >= _UNCONDITIONAL_SHARE
            conditions = [x * self._for_each_clip(is_kept, x) for x in conditions]
        along = self._for_each_clip(time, end)
        found: Tensor = self._graph.network(start + (end - start) * along, time, *conditions)
        if node.predicts == "velocity":
            return (found - (end - start)).abs().square().mean()
        # An error in the end point bends the velocity more as the time that is left shrinks.
        return ((found - end).abs().square() / (1.1 - along)).mean()

    @torch.no_grad()
    def trial(self, rng: np.random.Generator, solvers: Sequence[Solver]) -> list[float]:
        """The task's own loss with each solver, on one batch and from the same noise."""
        graph, (damaged, clean) = self._graph, self._pairs.draw(rng, self._batch)
        clips, losses = [graph.signals(clip) for clip in damaged], []
        for tableau, steps in solvers:
            self._generator.schedule = replace(
                self._generator.schedule, tableau=tableau, steps=steps
            )
            with graph.bound.blamed():
                made = [graph.output(x, self._flow(*graph.conditions(x))) for x in clips]
            losses.append(float(self._pairs.judge(torch.stack(made), clean)))
        return losses
