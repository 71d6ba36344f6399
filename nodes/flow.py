"""The flow-matching generators."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hopline.errors import HoplineError
from hopline.files import digest
from hopline.graph.node import Degradable, Live, Mismatch, Node, Solver, Specs, require
from hopline.graph.spec import Framing, Spec
from hopline.models.flow.solvers import SOLVERS, Schedule, Tableau
from hopline.models.flow.tasks import BINS, MEL_BANDS, TASKS, FlowConfig, Task, VelocityConfig
from hopline.models.header import shipped_models
from hopline.nodes.spatial.nodes import require_poses
from hopline.nodes.spectral import framing
from hopline.nodes.velocity import RunsVelocity
from hopline.nodes.weights import Weights, flow_config, with_weights_of_version_1

_FEATURES = {"magnitudes": (BINS + 1, "magnitude"), "mel": (MEL_BANDS, "mel")}


class _SolvesFlow(Degradable):
    """The parameters that choose a model of ours, and the solver for it or for a user's network."""

    families: ClassVar[tuple[str, ...]]

    model: Weights
    """A shipped model, or a file that `hopline train` wrote."""
    solver: Literal["auto", "euler", "midpoint", "heun", "learned"] | Tableau = "auto"
    """`auto` is the model's own. A tableau is written `{rows: [[], [0.5]], weights: [0, 1]}`."""
    steps: Live[Annotated[int, Field(ge=0, le=32)] | None] = None
    """Solver steps. By default, the model's. 0 leaves the flow out. A stream can lower them."""
    skip: Annotated[float, Field(ge=0, le=0.95)] | None = None
    """Early skip: the share of the time interval that is left out. By default, the model's."""

    @functools.cached_property
    def _config(self) -> FlowConfig:
        return flow_config(self.model)

    @property
    def _task(self) -> Task:
        return TASKS[self._config.task]

    @property
    def _solver_config(self) -> FlowConfig | VelocityConfig:
        """Where the solver's defaults come from."""
        return self._config

    @property
    def _schedule(self) -> Schedule:
        config = self._solver_config
        solver = config.solver if self.solver == "auto" else self.solver
        skip = config.skip if self.skip is None else self.skip
        if solver == "learned":
            if not config.learned:
                raise HoplineError("its model has no learned solver.\nRun `hopline train solver`.")
            calls = len(config.learned.weights)
            if self.steps in (None, calls):
                return Schedule(config.learned, 1, skip, config.temperature)
            if self.solver == "learned":
                raise HoplineError(f"its learned solver takes {calls} steps.\nRemove `steps`.")
            solver = "euler"
        # To name a solver is to ask for the flow, even of a model that leaves it out by default.
        usual_steps = config.steps if self.solver == "auto" else max(config.steps, 1)
        steps = usual_steps if self.steps is None else self.steps
        tableau = SOLVERS[solver] if isinstance(solver, str) else solver
        return Schedule(tableau, steps, skip, config.temperature)

    def _require_solver(self) -> None:
        """Working out the schedule refuses a solver that the model does not have."""
        _ = self._schedule

    def _require_frames(self, inputs: Specs) -> Spec:
        """Refuses an input that the model was not made for. Gives the spec of its spectrum."""
        task, port = self._task, next(iter(inputs))
        if task.family not in self.families:
            other = "spatial_flow" if task.family == "spatialiser" else "flow"
            raise HoplineError(f"its model is for {self._config.task}.\nUse a `{other}` node.")
        size, maker = _FEATURES.get(task.takes, (BINS + 1, "stft"))
        kind = "spectrum" if task.takes == "spectrum" else "features"
        if inputs[port].kind != kind or (kind == "features" and inputs[port].shape[1:] != (size,)):
            fix = f"Add before it:  {maker}: {{type: {maker}}}"
            raise Mismatch(port, f"{task.takes} of {size} values", inputs[port].form, fix)
        given = framing(inputs, kind, port)
        config = self._config.for_input_at(inputs[port].rate * given.hop)
        spec = require(inputs, port, kind, config.rate)
        wanted = Framing(config.window, config.hop, config.synthesis)
        if given != wanted:
            raise Mismatch(port, f"frames of {wanted}", str(given), f"Give the stft:  {wanted}")
        return spec.but(kind="spectrum", shape=(spec.channels, config.bins), dtype="complex64")

    def _load(self) -> Any:
        from hopline.models import storage

        return storage.load(Path(self.model))

    def fingerprint(self) -> str | None:
        return digest(self.model)

    def as_in_version_1(self) -> Node:
        return with_weights_of_version_1(self, "model")

    @property
    def _is_learned(self) -> bool:
        return self._schedule.tableau is self._solver_config.learned

    def solver_plan(self) -> Solver:
        plan = self._schedule
        steps = len(plan.call_times) if self._is_learned else plan.steps
        return Solver(steps, "model.flow", plan.call_times)

    def with_steps(self, steps: int) -> Degradable:
        node = copy.copy(self)
        node.steps = steps
        if self._is_learned:  # it has no shorter form
            node.solver = "euler"
        return node


class Flow(RunsVelocity, _SolvesFlow):
    """Generates a signal by flow matching, with one of Hopline's models or your own network.

    A `model` makes a clean spectrum from a damaged one, from its magnitudes or from its Mel bands.
    One that repairs a spectrum also has port `gain`: what each frame's highest bins were given.
    A `velocity` network takes any number of inputs of any kind. It runs your Python.
    """

    input_ports = None
    families = ("restorer", "rephaser")
    model: Weights = "denoise"
    """A shipped model, or a file that `hopline train` wrote."""
    strength: Live[Annotated[float, Field(ge=0, le=1)]] = 1.0
    """Limits a repair: `1 - strength` of the input stays, so 0.9 takes off at most 20 dB."""
    link: bool = True
    """Give all channels one gain, for a steady stereo image, if the model only takes away."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.velocity is None:
            return
        if self.model not in (Flow.model, str(shipped_models()[Flow.model])):
            raise ValueError("give `model` or `velocity`, not both. A network's file is `weights`")
        if self.strength != 1 or not self.link:
            raise ValueError("`strength` and `link` go with `model`. Remove them")
        if self.steps == 0:
            raise ValueError("a `velocity` network needs at least 1 step")

    @property
    def _solver_config(self) -> FlowConfig | VelocityConfig:
        return self._config if self.velocity is None else self._velocity_config

    def fingerprint(self) -> str | None:
        return super().fingerprint() if self.velocity is None else None

    @property
    def weights_parameter(self) -> str:
        if self.velocity is None:
            return "model"
        return "velocity" if isinstance(self.velocity, Path) else "weights"

    def as_in_version_1(self) -> Node:
        return super().as_in_version_1() if self.velocity is None else self

    def solver_plan(self) -> Solver:
        plan = super().solver_plan()
        if self.velocity is None:
            return plan
        in_blocks = self.block is not None
        return Solver(plan.steps, "solver", plan.call_times, is_users=True, in_blocks=in_blocks)

    @property
    def _links(self) -> bool:
        return self.link and self._task.fills_from == BINS

    def output_specs(self, inputs: Specs) -> Specs:
        if self.velocity is not None:
            return {"out": self._velocity_spec(inputs, self._schedule)}
        if len(inputs) > 1:
            raise HoplineError(
                f"its model takes 1 input, but it has {len(inputs)}.\nWrite `from: NODE`."
            )
        spec = self._require_frames(inputs)
        self._require_solver()
        if self._task.family == "rephaser":
            if self.strength != 1:
                raise HoplineError("its model has no spectrum to mix in.\nRemove `strength`.")
            return {"out": spec}
        shape = (1 if self._links else spec.channels,)
        return {"out": spec, "gain": Spec("features", spec.rate, shape, framing=spec.framing)}

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.flow.enhancer import Enhancer, TimeLast

        if self.velocity is not None:
            return self._velocity_module(inputs, self._schedule)
        if self._task.family == "rephaser":
            return TimeLast(self._load(), self._schedule)
        return Enhancer(
            self._load(), self._schedule, self._links, lambda x: self.live("strength", x)
        )


class SpatialFlow(_SolvesFlow):
    """Makes two ears' spectra from a mono one at 48 kHz, and a pose for each frame.

    Put a `distance` node before its `stft`: the model leaves delay and level to that.
    """

    input_ports = ("in", "pose")
    families = ("spatialiser",)
    model: Weights = "binaural"
    """A shipped model, or a file that `hopline train` wrote."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec = self._require_frames(inputs)
        self._require_solver()
        require_poses(inputs)
        return spec.but(shape=(2, BINS + 1))

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models.flow.enhancer import TimeLast

        return TimeLast(self._load(), self._schedule)
