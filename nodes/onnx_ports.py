"""Which of an ONNX model's inputs and outputs carry the signal, and which feed each other."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hopline.errors import HoplineError

_DTYPES = {"float": "float32", "double": "float64"}
# Words that only say whether state goes in or comes out, as in h_in and h_out.
_DIRECTIONS = {"in", "input", "old", "prev", "previous", "past", "init", "initial"}
_DIRECTIONS |= {"out", "output", "new", "next", "present", "final", "updated"}
_STATE_NAME = re.compile(r"[hc]x?[\dn]*|.*(state|cache|hidden|history|memory|buffer).*")


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it. A free axis has a name or None for its size."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str

    @staticmethod
    def of(declared: Any) -> Port:
        element = declared.type.removeprefix("tensor(").removesuffix(")")
        return Port(declared.name, tuple(declared.shape), _DTYPES.get(element, element))

    def __str__(self) -> str:
        return f"'{self.name}' [{', '.join(str(size or '?') for size in self.shape)}]"

    @property
    def free_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if not isinstance(size, int)]

    def fits(self, shape: Sequence[int | str | None]) -> bool:
        return len(shape) == len(self.shape) and all(
            own == size or not isinstance(own, int) or not isinstance(size, int)
            for own, size in zip(self.shape, shape, strict=True)
        )

    @property
    def stem(self) -> str:
        """Its name without the direction. A bare number is only a position, and gives no stem."""
        name = self.name.replace("past_key_values", "past")  # as transformers exports it
        words = map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))
        stem = "".join(word for word in words if word not in _DIRECTIONS)
        return "" if stem.isdigit() else stem


def _same_stem(taken: Port, given: Port) -> bool:
    return bool(taken.stem) and taken.stem == given.stem


def _same_but_for_a_mark(taken: Port, given: Port) -> bool:
    """As h0 and hn, state and stateN, or r1i and r1o."""
    before = {taken.stem, re.sub(r"[0i]$", "", taken.stem)}
    after = {given.stem, re.sub(r"[1no]$", "", given.stem)}
    return any(before & after)


def _same_form(taken: Port, given: Port) -> bool:
    return taken.dtype == given.dtype and taken.fits(given.shape)


def _sole_matches(
    inputs: Collection[Port], outputs: Collection[Port], match: Callable[[Port, Port], bool]
) -> dict[Port, Port]:
    """The pairs in which neither port matches anything else."""
    pairs = [(taken, given) for taken in inputs for given in outputs if match(taken, given)]
    return {
        taken: given
        for taken, given in pairs
        if sum(other is taken or another is given for other, another in pairs) == 1
    }


def _pairs_by_name(inputs: Collection[Port], outputs: Collection[Port]) -> dict[Port, Port]:
    pairs = _sole_matches(inputs, outputs, _same_stem)
    pairs |= _sole_matches(
        [port for port in inputs if port not in pairs],
        [port for port in outputs if port not in pairs.values()],
        _same_but_for_a_mark,
    )
    # An output whose shape the file leaves out shows no axes.
    return {x: y for x, y in pairs.items() if not y.shape or _same_form(x, y)}


def signal_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> tuple[Port, Port]:
    """The first input and the first output that are not plainly state."""
    pairs = _pairs_by_name(inputs, outputs)
    state = {taken: given for taken, given in pairs.items() if _STATE_NAME.fullmatch(taken.stem)}
    return (
        next((port for port in inputs if port not in state), inputs[0]),
        next((port for port in outputs if port not in state.values()), outputs[0]),
    )


def pair_state(
    inputs: Sequence[Port], outputs: Sequence[Port], signal: tuple[Port, Port]
) -> Mapping[str, str]:
    """For each of `inputs`, the output that feeds it. The order in the file is no evidence."""
    pairs = _pairs_by_name(inputs, outputs)
    for taken, given in _sole_matches(inputs, outputs, _same_form).items():
        # A name that goes with one of the signal's ports shows that port to be state instead.
        is_crossed = _same_stem(signal[0], given) or _same_stem(taken, signal[1])
        if taken not in pairs and given not in pairs.values() and not is_crossed:
            pairs[taken] = given
    if unfed := [port for port in inputs if port not in pairs]:
        name = unfed[0].name
        spare = ", ".join(str(port) for port in outputs if port not in pairs.values())
        if not spare:
            raise HoplineError(
                f"nothing feeds its input {unfed[0]}.\n"
                f"Give its value:  constants: {{{name}: VALUE}}"
            )
        raise HoplineError(
            f"neither names nor shapes tell what feeds its input {unfed[0]}, of {spare}.\n"
            f"Add  state: {{{name}: OUTPUT}}  or  constants: {{{name}: VALUE}}. If the signal does "
            f"not go from '{signal[0].name}' to '{signal[1].name}', set `input` and `output`."
        )
    return {taken.name: pairs[taken].name for taken in inputs}
