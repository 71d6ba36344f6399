"""Translates between the layout of a user's module and a graph's.

A layout has a letter for each axis: B (batch), C (channels), F (bins), H and W, and T (time).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopline.errors import HoplineError
from hopline.models.user.weights import float_tensors

_AXES = "BCFT"


def _is_all_float64(model: nn.Module) -> bool:
    return {tensor.dtype for tensor in float_tensors(model)} == {torch.float64}


def _widened(signal: Tensor) -> Tensor:
    return signal.to(torch.promote_types(signal.dtype, torch.float64))


def _picked(result: Any, output: int | str) -> Tensor:
    """One of the model's results. A number also counts through a dict."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping) and isinstance(output, int):
        result = list(result.values())
    picked: Tensor = result[output]
    return picked


def _require_rank(result: Tensor, layout: str) -> None:
    if result.ndim != len(layout):
        raise HoplineError(
            f"its output has {result.ndim} axes, not those of {layout}. Set out_layout."
        )


def _with_bins_on_c(layout: str) -> str:
    """A model whose layout has no F takes a spectrum's bins as its channels."""
    return layout if "F" in layout else layout.replace("C", "F")


def _one_by_one(batches: Sequence[Tensor]) -> list[list[Tensor]]:
    """An input of one group, such as a mono side chain, goes into every call."""
    groups = [batch.split(1) for batch in batches]
    return [
        [each[index] if len(each) > 1 else each[0].clone() for each in groups]
        for index in range(max(map(len, groups)))
    ]


class Adapter(nn.Module):
    """Calls a model of sound or spectra as a graph needs it called.

    A signal's channels are cut into groups of as many as the model takes, which form a batch.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: str,
        out_layout: str | None,
        channels: Sequence[int],
        output: int | str,
    ) -> None:
        super().__init__()
        self.model = model
        self.channels = channels
        self.output = output
        self.layout = layout
        self.out_layout = out_layout or layout
        self._takes_float64 = _is_all_float64(model)
        self.is_batched = "B" in layout
        """Whether all groups of channels go in at once. If not, it is called for each."""

    def forward(self, *signals: Tensor) -> Tensor:
        """Each signal is (channels, time) or (channels, bins, time), and so is the result."""
        framed = signals[0].ndim == 3 and "F" not in self.layout
        given = list(map(self._grouped, signals, self.channels))
        batches = [given] if self.is_batched else _one_by_one(given)
        y = torch.cat([self._run(batch, framed) for batch in batches]).flatten(0, 1)
        return y[:, 0] if y.shape[1] == 1 and "F" not in self.out_layout else y

    def _grouped(self, signal: Tensor, channels: int) -> Tensor:
        signal = _widened(signal) if self._takes_float64 else signal
        signal = signal if signal.ndim == 3 else signal[:, None]
        return signal.unflatten(0, (-1, channels))  # type: ignore[no-any-return]

    def keep_batch_only_if_exact(self, examples: Sequence[Tensor]) -> None:
        """Tries both ways, and goes on with a batch only if that gives the same.

        A model of several inputs that was written for a batch of one may mix up the items.
        """
        with torch.no_grad():
            try:
                together = self(*(example.clone() for example in examples))
                self.is_batched = False
                apart = self(*examples)
            except Exception:  # a call for each is right in any case, and tracing reports errors
                self.is_batched = False
                return
        self.is_batched = together.shape == apart.shape and bool(
            (together - apart).abs().max() <= 1e-4 * apart.abs().max()
        )

    def _run(self, batch: list[Tensor], framed: bool) -> Tensor:
        """Takes and gives tensors of (batch, channels, bins, time)."""
        y = _picked(self.model(*map(self._in_layout, batch)), self.output)
        _require_rank(y, self.out_layout)
        layout = _with_bins_on_c(self.out_layout) if framed else self.out_layout
        absent = [letter for letter in _AXES if letter not in layout]
        letters = [*layout, *absent]
        y = y[(..., *[None] * len(absent))]
        return y.permute(*map(letters.index, _AXES))

    def _in_layout(self, x: Tensor) -> Tensor:
        layout = _with_bins_on_c(self.layout) if x.shape[2] > 1 else self.layout
        absent = [axis for axis, letter in enumerate(_AXES) if letter not in layout]
        if any(x.shape[axis] > 1 for axis in absent):
            raise HoplineError(
                f"layout {self.layout} has no axis for the input's channels or bins."
            )
        return x.permute(*map(_AXES.index, layout), *absent).flatten(len(layout) - 1)


class FrameAdapter(nn.Module):
    """For video. A model whose layout has no T takes each frame as an item of its batch."""

    def __init__(self, model: nn.Module, layout: str, out_layout: str | None, output: int | str):
        super().__init__()
        self.model, self.output = model, output
        self._takes_float64 = _is_all_float64(model)
        self.layout, self.out_layout = (
            letters if "T" in letters else letters.replace("B", "T")
            for letters in (layout, out_layout or layout)
        )

    def forward(self, *videos: Tensor) -> Tensor:
        """Each is (channels, height, width, time), and so is the result, if it is a picture."""
        videos = tuple(map(_widened, videos)) if self._takes_float64 else videos
        y = _picked(self.model(*map(self._in_layout, videos)), self.output)
        _require_rank(y, self.out_layout)
        y = y.permute([self.out_layout.index(axis) for axis in "BCHWT" if axis in self.out_layout])
        return y[0] if "B" in self.out_layout else y

    def _in_layout(self, video: Tensor) -> Tensor:
        if "B" in self.layout:
            return video[None].permute(["BCHWT".index(letter) for letter in self.layout])
        return video.permute(["CHWT".index(letter) for letter in self.layout])
