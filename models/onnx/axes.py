"""What each axis of an ONNX model's signal means.

A layout has a letter for each axis: B (batch, or any other axis of one), C (channels), F (bins or
features), H and W (of a picture), T (time) and P (the real and imaginary parts).
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from hopline import Spec
from hopline.errors import HoplineError
from hopline.models.onnx.ports import Port

LETTERS = "BCFHWTP"  # in the order of a graph's own axes


@dataclass(frozen=True)
class Axes:
    """A letter and a size for each axis of a model's input or output."""

    letters: str
    shape: tuple[int, ...]

    def size(self, letter: str) -> int:
        """The values on all the axes with this letter together."""
        return math.prod(self.sizes(letter))

    def sizes(self, letters: str) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._order if self.letters[axis] in letters)

    @property
    def wide(self) -> list[tuple[str, int]]:
        """The axes that hold more than one value."""
        return [each for each in zip(self.letters, self.shape, strict=True) if each[1] > 1]

    @functools.cached_property
    def _order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: LETTERS.index(self.letters[axis]))

    def lasting(self, steps: int) -> Axes:
        """With another size along time."""
        axis = self.letters.index("T")
        return Axes(self.letters, (*self.shape[:axis], steps, *self.shape[axis + 1 :]))

    def to_model(self, signal: np.ndarray) -> np.ndarray:
        """From (channels, ..., time)."""
        if signal.dtype.kind == "c":
            signal = np.stack([signal.real, signal.imag], -1)
        return signal.reshape(self.sizes(LETTERS)).transpose(np.argsort(self._order))

    def from_model(self, result: np.ndarray) -> np.ndarray:
        """To (channels, ..., time)."""
        shape = (self.size("C"), *self.sizes("FHW"), self.size("T"), self.size("P"))
        parts = result.transpose(self._order).reshape(shape)
        if self.size("P") == 2:
            parts = np.ascontiguousarray(parts).view(np.complex64)
        return parts[..., 0]

    def noise(self, seed: int = 0, level: float = 0.1) -> np.ndarray:
        """It is positive, since a model of magnitudes may take its logarithm."""
        return level * np.random.default_rng(seed).random(self.shape, np.float32)


def stated_input(port: Port, letters: str, spec: Spec, steps: int) -> Axes:
    """The axes of one call's input, where the user has given their letters.

    A letter may stand for several axes. One whose size the file leaves free takes what is left.
    """
    wanted = {"T": steps, "P": 2 if "complex" in spec.dtype else 1, "B": 1}
    if spec.kind == "video":
        wanted |= dict(zip("CHW", spec.shape, strict=True)) | {"F": 1}
    else:
        wanted |= {"F": math.prod(spec.shape[1:]), "H": 1, "W": 1}
    declared = port.shape or (None,) * len(letters)  # a file may leave the whole shape out
    if len(declared) != len(letters):
        raise HoplineError(f"its input is {port}.\nGive `layout` a letter for each axis.")
    shape = [size if isinstance(size, int) else 1 for size in declared]
    for axis, letter in enumerate(letters):
        if not isinstance(declared[axis], int):
            shape[axis] = wanted.get(letter, 1) // Axes(letters, tuple(shape)).size(letter)
    axes = Axes(letters, tuple(shape))
    for letter, size in wanted.items():
        if axes.size(letter) != size:
            fix = "Set hop or context" if letter == "T" else "Correct `layout` or the signal"
            raise HoplineError(
                f"its input is {port}, but a call has {size} on axis {letter} of {letters}.\n"
                f"{fix} to fit."
            )
    if spec.channels % axes.size("C"):
        raise HoplineError(
            f"it takes {axes.size('C')} channels at once, but gets {spec.channels}.\n"
            "Match them with `merge`, `split` or `downmix`."
        )
    return axes


def stated_output(shape: tuple[int, ...], letters: str) -> Axes:
    axes = Axes(letters, shape)
    if len(shape) != len(letters) or axes.size("B") != 1 or axes.sizes("P") not in ((), (2,)):
        raise HoplineError(
            f"its output is {list(shape)}, which does not fit {letters}.\n"
            "Give `out_layout` a letter for each axis. B must have a size of 1, and P of 2."
        )
    return axes


def exported_letters(port: Port, steps: int) -> str:
    """`hopline export` writes (1, channels, ..., steps), and then any complex parts."""
    has_parts = len(port.shape) > 4 and port.shape[-2:] == (steps, 2)
    end = "TP" if has_parts or port.shape[-1] != steps else "T"
    return "BC" + "F" * (len(port.shape) - 2 - len(end)) + end
