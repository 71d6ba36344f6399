"""Which of an ONNX model's inputs and outputs carry the signal, and which feed each other."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hopline.errors import HoplineError

_DTYPES = {"float": "float32", "double": "float64"}
# Words that only say whether a value goes in or comes out, as in h_in and h_out. The first set
# also says that it is carried from one call to the next.
_CARRIED = {"old", "prev", "previous", "past", "init", "initial"}
_CARRIED |= {"new", "next", "present", "updated"}
_DIRECTIONS = _CARRIED | {"in", "input", "out", "output", "final"}
_STATE_STEM = re.compile(
    r"[hc]x?[\dn]*|.*(state|cache|hidden|history|memory|buffer|overlap).*|tail\d*"
)
_SIGNAL_STEM = re.compile(
    r"([xy]|audio|wav|wave|waveform|pcm|signal|samples|speech|mix|noisy|enh|enhanced|denoised"
    r"|spec|spectrum|image|src|frames?|chunk|data)+"
)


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
    def _words(self) -> list[str]:
        name = self.name.replace("past_key_values", "past")  # as transformers exports it
        return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]

    @property
    def stem(self) -> str:
        """Its name without the direction. A bare number is only a position, and gives no stem."""
        stem = "".join(word for word in self._words if word not in _DIRECTIONS)
        return "" if stem.isdigit() else stem

    @property
    def is_named_as_state(self) -> bool:
        return bool(_CARRIED.intersection(self._words) or _STATE_STEM.fullmatch(self.stem))

    @property
    def is_named_as_signal(self) -> bool:
        is_bare = self.name.lower() in ("in", "input", "inputs", "out", "output", "outputs")
        return is_bare or (bool(_SIGNAL_STEM.fullmatch(self.stem)) and not self.is_named_as_state)


def _same_stem(taken: Port, given: Port) -> bool:
    return bool(taken.stem) and taken.stem == given.stem


def _same_but_for_a_suffix(taken: Port, given: Port) -> bool:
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
        _same_but_for_a_suffix,
    )
    return {taken: given for taken, given in pairs.items() if _may_feed(taken, given)}


def _may_feed(taken: Port, given: Port) -> bool:
    # input_lengths and output_lengths describe the signal, but new_processed_lens is state.
    is_length = re.search(r"len(gth)?s?$", taken.stem) and not given.is_named_as_state
    # A file may leave out an output's shape, and then we cannot compare it.
    return not is_length and (not given.shape or _same_form(taken, given))


def _is_unnamed_stack(port: Port) -> bool:
    """As Keras exports the state of several layers: 'input_3' [1, 2, 128, 2].

    A gain, a length or an embedding has one axis of values at most.
    """
    return not port.stem and sum(isinstance(size, int) and size > 1 for size in port.shape) > 1


def _state_pairs(
    inputs: Collection[Port], outputs: Collection[Port], declared: Collection[str]
) -> dict[Port, Port]:
    """By name. A shape can match by chance, so it counts only for an input known to be state."""
    pairs = _pairs_by_name(inputs, outputs)
    for taken, given in _sole_matches(inputs, outputs, _same_form).items():
        is_state = taken.name in declared or taken.is_named_as_state or _is_unnamed_stack(taken)
        is_spare = given not in pairs.values() and not given.is_named_as_signal
        if is_state and is_spare:
            pairs.setdefault(taken, given)
    return pairs


def _likeliest_signal(scores: Mapping[Port, int], side: str) -> Port:
    best = [port for port, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise HoplineError(
            f"nothing tells which of its {side}s is the signal: {', '.join(map(str, best))}.\n"
            f"Add  {side}: NAME. Other inputs go under `state` or `constants`."
        )
    return best[0]


def signal_input(
    inputs: Sequence[Port], outputs: Sequence[Port], declared: Collection[str]
) -> Port:
    """`declared` are the inputs that the user gave a first value or shape, as only state has."""
    paired = _state_pairs(inputs, outputs, declared)
    # A name such as audio_in outweighs being paired, since audio_out goes with it.
    scores = {}
    for port in [port for port in inputs if port.name not in declared] or inputs:
        signs_of_state = [port.is_named_as_state, port in paired]
        scores[port] = (2 if port.is_named_as_signal else 0) - sum(signs_of_state)
    return _likeliest_signal(scores, "input")


def signal_output(
    signal: Port, others: Sequence[Port], outputs: Sequence[Port], declared: Collection[str]
) -> Port:
    """`signal` is the input that takes the signal, and `others` are those still to be fed."""
    state = _state_pairs(others, outputs, declared).values()
    scores = {}
    for port in [port for port in outputs if port not in state] or outputs:
        scores[port] = 2 if port.is_named_as_signal or _same_stem(signal, port) else 0
        # Transformers call their main output last_hidden_state. So a name like that counts against
        # an output only if there is an input that it could feed.
        if port.is_named_as_state and any(_same_form(taken, port) for taken in others):
            scores[port] -= 1
    return _likeliest_signal(scores, "output")


def pair_state(
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    declared: Collection[str],
    signal: tuple[Port, Port],
) -> Mapping[str, str]:
    """For each of `inputs`, the output that feeds it. The order in the file is no evidence."""
    pairs = _state_pairs(inputs, outputs, declared)
    if unfed := [port for port in inputs if port not in pairs]:
        name = unfed[0].name
        spare = ", ".join(str(port) for port in outputs if port not in pairs.values())
        if not spare:
            raise HoplineError(
                f"nothing feeds its input {unfed[0]}.\n"
                f"Give its value:  constants: {{{name}: VALUE}}"
            )
        raise HoplineError(
            f"nothing tells whether its input {unfed[0]} is fed by one of {spare}.\n"
            f"Add  state: {{{name}: OUTPUT}}  or  constants: {{{name}: VALUE}}. If the signal does "
            f"not go from '{signal[0].name}' to '{signal[1].name}', set `input` and `output`."
        )
    return {taken.name: pairs[taken].name for taken in inputs}
