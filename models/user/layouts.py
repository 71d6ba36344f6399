"""Translates between the layout of a user's module and a graph's.

A layout has a letter for each axis: B (batch), C (channels), F (bins), H and W, and T (time).
A result may also have S (sources).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hopline.errors import HoplineError
from hopline.models.user.results import Results
from hopline.models.user.weights import float_tensors

_AXES, _PICTURE_AXES = "BCFT", "BCHWT"


def _is_all_float64(model: nn.Module) -> bool:
    return {tensor.dtype for tensor in float_tensors(model)} == {torch.float64}


def _widened(signal: Tensor) -> Tensor:
    return signal.to(torch.promote_types(signal.dtype, torch.float64))


def _with_time(layout: str) -> str:
    """A model of single pictures takes each frame as an item of its batch."""
    return layout if "T" in layout else layout.replace("B", "T")


def _is_for_pictures(layout: str) -> bool:
    return "H" in layout or "W" in layout


def _with_bins_on_c(layout: str) -> str:
    """A model whose layout has no F takes a spectrum's bins as its channels."""
    return layout if "F" in layout else layout.replace("C", "F")


def _one_by_one(batches: Sequence[Tensor]) -> list[list[Tensor]]:
    """An input of one group, such as a mono side chain, goes into every call."""
    groups = [batch.split(1) if len(batch) > 1 else [batch] for batch in batches]
    if (calls := max(map(len, groups))) == 1:
        return [list(batches)]
    return [
        [each[index] if len(each) > 1 else each[0].clone() for each in groups]
        for index in range(calls)
    ]


class Adapter(nn.Module):
    """Calls a model as a graph needs it called.

    A signal's channels are cut into groups of as many as the model takes, which form a batch.
    A picture is always one group. `layout` is for all inputs, or has an entry for each.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: str | Sequence[str],
        out_layout: str | Mapping[int | str, str] | None,
        channels: Sequence[int],
        output: int | str,
        sources: Sequence[str] = (),
        ports: Sequence[str] = ("out",),
    ) -> None:
        super().__init__()
        self.model, self.channels, self.ports = model, channels, tuple(ports)
        layouts = [layout] * len(channels) if isinstance(layout, str) else layout
        self.layouts = [_with_time(each) for each in layouts]
        if isinstance(out_layout, Mapping):
            self._results = Results(layouts[0], out_layout, output, sources)
        else:
            self._results = Results(out_layout or layouts[0], {}, output, sources)
        self._takes_float64 = _is_all_float64(model)
        self.is_batched = all("B" in x and not _is_for_pictures(x) for x in self.layouts)
        """Whether all groups of channels go in at once. If not, it is called for each."""

    def forward(self, *signals: Tensor) -> Tensor | dict[str, Tensor]:
        """Each signal is (channels, ..., time), and so is the result, or that of each port."""
        framed = signals[0].ndim == 3 and "F" not in self.layouts[0]
        given = list(map(self._grouped, signals, self.channels))
        batches = [given] if self.is_batched else _one_by_one(given)
        calls = [self.model(*map(_in_layout, batch, self.layouts)) for batch in batches]
        by_port = {}
        for port in self.ports:
            tensors, layouts = zip(*(self._results.at_port(x, port) for x in calls), strict=True)
            by_port[port] = _as_signal(tensors, _with_time(layouts[0]), framed)
        return by_port["out"] if self.ports == ("out",) else by_port

    def _grouped(self, signal: Tensor, channels: int) -> Tensor:
        signal = self.in_precision(signal)
        if signal.ndim == 4:
            return signal[None]
        signal = signal if signal.ndim == 3 else signal[:, None]
        return signal.unflatten(0, (-1, channels))  # type: ignore[no-any-return]

    def arguments(self, signals: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """What the model is given for the first group of channels."""
        batch = _one_by_one(list(map(self._grouped, signals, self.channels)))[0]
        return tuple(map(_in_layout, batch, self.layouts))

    def in_precision(self, x: Tensor) -> Tensor:
        return _widened(x) if self._takes_float64 else x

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
        pairs = zip(tree_leaves(together), tree_leaves(apart), strict=True)
        self.is_batched = all(_agree(found, wanted) for found, wanted in pairs)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool((found * 1.0 - wanted * 1.0).abs().max() <= 1e-4 * (wanted * 1.0).abs().max())


def _in_layout(x: Tensor, layout: str) -> Tensor:
    """From (batch, channels, bins, time), or (batch, channels, height, width, time)."""
    if x.ndim == len(_PICTURE_AXES):
        x, letters = (x, _PICTURE_AXES) if "B" in layout else (x[0], _PICTURE_AXES[1:])
        return x.permute(*map(letters.index, layout))
    letters = _with_bins_on_c(layout) if x.shape[2] > 1 else layout
    absent = [axis for axis, letter in enumerate(_AXES) if letter not in letters]
    if any(x.shape[axis] > 1 for axis in absent):
        raise HoplineError(f"layout {layout} has no axis for the input's channels or bins.")
    return x.permute(*map(_AXES.index, letters), *absent).flatten(len(letters) - 1)


def _as_signal(results: Sequence[Tensor], layout: str, framed: bool) -> Tensor:
    """Joins what each call gave. With `framed`, the model has bins where its layout says C."""
    if _is_for_pictures(layout):
        if len(results) > 1:
            raise HoplineError(
                "it gives a picture for each channel of its sound.\n"
                "Set channels to as many as its model takes at once, or `downmix` them."
            )
        picture = results[0].permute([layout.index(x) for x in _PICTURE_AXES if x in layout])
        return picture[0] if "B" in layout else picture
    present = _with_bins_on_c(layout) if framed else layout
    absent = [letter for letter in _AXES if letter not in present]
    order = [[*present, *absent].index(letter) for letter in _AXES]
    y = torch.cat([each[(..., *[None] * len(absent))].permute(order) for each in results])
    y = y.flatten(0, 1)
    return y[:, 0] if y.shape[1] == 1 and "F" not in layout else y
