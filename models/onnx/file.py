"""A loaded ONNX file: its ports, the first values of its state, and one call of it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hopline.errors import HoplineError, suggest
from hopline.files import digest
from hopline.models.onnx.ports import Port, pair_state, signal_input, signal_output

State = dict[str, Any]
"""ONNX Runtime's values, on the provider's device, for every input but the signal."""
_NEWEST_EXPORT = 1


class CallFailed(HoplineError):
    """ONNX Runtime could not run the model on what it was given."""


class Export(NamedTuple):
    """What `hopline export` recorded about the signal's ports."""

    rate: float
    hop: int
    out_hop: int
    out_delay: int


class Trial(NamedTuple):
    """What a few calls on a test signal gave."""

    outputs: list[np.ndarray]
    state_shapes: dict[str, tuple[int, ...]]

    def equals(self, other: Trial) -> bool:
        return self.state_shapes == other.state_shapes and all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-6, equal_nan=True)
            for ours, theirs in zip(self.outputs, other.outputs, strict=True)
        )


def _require_known(names: Iterable[str | None], known: Mapping[str, Port]) -> None:
    for name in names:
        if name is not None and name not in known:
            raise HoplineError(f"the model has no '{name}'.\n{suggest(name, known)}")


class OnnxFile:
    """A model, with each of its inputs known as the signal, as state or as a constant.

    It holds weights and no state, so all streams of a node share one. The keyword arguments are
    the `onnx` node's parameters.
    """

    def __init__(
        self,
        session: Any,
        path: Path,
        provider: str,
        *,
        input: str | None,
        output: str | None,
        state: Mapping[str, str],
        initial: Mapping[str, Any],
        constants: Mapping[str, Any],
        shapes: Mapping[str, Sequence[int]],
        scale: float,
    ) -> None:
        self._session = session
        self._provider = provider
        self._folder = path.parent
        self._scale = scale
        # Exporters keep the weights of a large model beside it, under one of these names.
        parts = [Path(f"{path}{suffix}") for suffix in ("", ".data", "_data")]
        self.digest = " ".join(digest(part) for part in parts if part.is_file())

        required = [Port.of(each) for each in session.get_inputs()]
        optional = [Port.of(each) for each in session.get_overridable_initializers()]
        self.inputs = {port.name: port for port in (*required, *optional)}
        outputs = {each.name: Port.of(each) for each in session.get_outputs()}
        _require_known([input, *state, *initial, *constants, *shapes], self.inputs)
        _require_known([output, *state.values()], outputs)

        # A file from `hopline export` describes its own ports and state.
        description = self._description(path)
        recorded = [each for each in description.get("state", ()) if each["input"] not in constants]
        state = {each["input"]: each["output"] for each in recorded} | dict(state)
        exported = {each["input"]: np.full(each["shape"], each["initial"]) for each in recorded}
        if description:
            input = input or description["inputs"][0]["name"]
            output = output or description["outputs"][0]["name"]

        # Among the ports that nobody has explained, we look for the signal, and then pair the rest.
        takes = [port for port in required if port.name not in (*state, *constants)]
        gives = [port for port in outputs.values() if port.name not in state.values()]
        if not takes:
            raise HoplineError("it has no input left for the signal.\nCheck state and constants.")
        declared = {*initial, *shapes}
        self.input = self.inputs[input] if input else signal_input(takes, gives, declared)
        takes = [port for port in takes if port != self.input]
        if output:
            self.output = outputs[output]
        else:
            self.output = signal_output(self.input, takes, gives or [*outputs.values()], declared)
        # An export lists all of its state, so any other output is a signal.
        gives = [] if description else [port for port in gives if port != self.output]
        self.feeds = {**state, **pair_state(takes, gives, declared, (self.input, self.output))}
        """For each state input, the output that feeds it."""
        self._fetched = [*dict.fromkeys([self.output.name, *self.feeds.values()])]
        self.export = self._export(description) if description else None

        self._guessed: list[str] = []  # the inputs with a free axis, which we start at size one
        values = dict.fromkeys(self.feeds, 0) | exported | dict(initial) | dict(constants)
        self._first = {
            name: self._first_value(self.inputs[name], value, shapes.get(name))
            for name, value in values.items()
        }

    def __deepcopy__(self, memo: Any) -> OnnxFile:
        return self

    def _description(self, path: Path) -> dict[str, Any]:
        metadata = self._session.get_modelmeta().custom_metadata_map
        description: dict[str, Any] = json.loads(metadata.get("hopline", "{}"))
        if (version := description.get("version", 0)) > _NEWEST_EXPORT:
            raise HoplineError(f"{path} has export format {version}.\nUpgrade Hopline.")
        return description

    def _export(self, description: Mapping[str, Any]) -> Export:
        ports = {each["name"]: each for each in (*description["inputs"], *description["outputs"])}
        _require_known([self.input.name, self.output.name], ports)
        taken, given = ports[self.input.name], ports[self.output.name]
        return Export(taken["rate"], taken["hop"], given["hop"], given["delay"])

    def _first_value(self, port: Port, value: Any, shape: Sequence[int] | None) -> np.ndarray:
        if isinstance(value, str):
            value = np.load(self._folder / value, allow_pickle=False)
        with np.errstate(invalid="ignore"):
            array = np.array(value).astype(port.dtype)
        if array.dtype.kind != "f" and not np.array_equal(array, value):
            raise HoplineError(
                f"its input {port} takes {port.dtype}, which cannot hold the value given for it.\n"
                "Give a whole number within that type's range."
            )
        if not array.ndim:
            if shape is None:
                shape = [size if isinstance(size, int) else 1 for size in port.shape]
                if port.free_axes:
                    self._guessed.append(port.name)  # for `require_known_sizes` to check
            return np.full(shape, array)
        if shape is not None and array.shape != tuple(shape):
            raise HoplineError(
                f"the value of '{port.name}' has the shape {list(array.shape)}, not {list(shape)}."
                "\nRemove it from `shapes`."
            )
        return array

    def on_device(self, arrays: Mapping[str, np.ndarray]) -> State:
        from onnxruntime import OrtValue

        return {name: OrtValue.ortvalue_from_numpy(x, self._provider) for name, x in arrays.items()}

    def start(self) -> State:
        return self.on_device(self._first)

    def call(self, state: State, signal: np.ndarray) -> np.ndarray:
        """Updates `state`. Each call allocates it anew, so it may change its shape.

        `signal` has a full scale of 1, and the result has the model's own.
        """
        binding = self._session.io_binding()
        signal = signal * self._scale
        if np.issubdtype(self.input.dtype, np.integer) and signal.dtype.kind == "f":
            limits = np.iinfo(self.input.dtype)
            signal = signal.round().clip(limits.min, limits.max)
        signal = np.ascontiguousarray(signal, self.input.dtype)
        try:
            binding.bind_cpu_input(self.input.name, signal)
            for name, value in state.items():
                binding.bind_ortvalue_input(name, value)
            for name in self._fetched:
                binding.bind_output(name, "cpu" if name == self.output.name else self._provider)
            self._session.run_with_iobinding(binding)
        except Exception as error:  # ONNX Runtime's errors share no base
            reason = " ".join(str(error).split())[-300:]
            raise CallFailed(
                f"the model fails on an input of {list(signal.shape)}: {reason}\n"
                "Check hop, context, layout and the shapes of its other inputs."
            ) from error
        results = dict(zip(self._fetched, binding.get_outputs(), strict=True))
        state.update({name: results[source] for name, source in self.feeds.items()})
        return np.array(results[self.output.name].numpy(), np.float32)

    def trial(
        self, signals: Iterable[np.ndarray], first: Mapping[str, np.ndarray] | None = None
    ) -> Trial:
        """Calls it on each signal in turn, from its first state with the changes in `first`."""
        state = self.on_device({**self._first, **(first or {})})
        outputs = [self.call(state, signal) for signal in signals]
        return Trial(outputs, {name: tuple(value.shape()) for name, value in state.items()})

    def require_known_sizes(self, signal: np.ndarray) -> None:
        """Refuses a free axis of state or of a constant, unless size one proves to be right."""
        for name in self._guessed:
            port = self.inputs[name]
            unknown = [axis for axis in port.free_axes if "batch" not in str(port.shape[axis])]
            sizes = ", ".join(str(size) if isinstance(size, int) else "SIZE" for size in port.shape)
            problem = f"file leaves a size of its input {port} free"
            fix = f"Add  shapes: {{{name}: [{sizes}]}}, or give `initial` an array."
            try:
                at_one = self.trial([signal])
            except CallFailed as failure:
                raise HoplineError(f"{failure}\nThe {problem}, and 1 was tried. {fix}") from None
            if not all(self._needs_no_size(name, axis, signal, at_one) for axis in unknown):
                returned = list(at_one.state_shapes[name])
                raise HoplineError(
                    f"the {problem}. Started at 1, it comes back as {returned}.\n{fix}"
                )

    def _needs_no_size(self, name: str, axis: int, signal: np.ndarray, at_one: Trial) -> bool:
        """True if the axis is a batch, or if the result is the same at another size."""
        returned = at_one.state_shapes[name][axis]
        resized = self._first[name].repeat(2 if returned == 1 else returned, axis)
        try:
            at_other = self.trial([signal], {name: resized})
        except CallFailed:
            return returned == 1
        is_batch = returned == 1 and at_other.outputs[0].size == 2 * at_one.outputs[0].size
        return is_batch or at_other.equals(at_one)
