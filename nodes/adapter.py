"""Loads the user's module and weights, and translates between its layout and a graph's."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hopline.errors import HoplineError
from hopline.graph.registry import load_object

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "state")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_AXES = "BCFT"


def load_model(
    reference: str | nn.Module, args: Mapping[str, Any], weights: Path | None
) -> nn.Module:
    """On the CPU and in evaluation mode. `reference` is a module, or names one or its maker."""
    found = load_object(reference) if isinstance(reference, str) else reference
    try:
        model = found if isinstance(found, nn.Module) else found(**args)
    except Exception as error:
        raise HoplineError(
            f"making {reference} failed: {type(error).__name__}: {error}\nCheck its args."
        ) from error
    if not isinstance(model, nn.Module):
        raise HoplineError(
            f"{reference} gives a {type(model).__name__}.\nIt must give an nn.Module."
        )
    if weights is not None:
        model = copy.deepcopy(model) if model is found else model  # other nodes may name it too
        _load_strictly(model, weights)
    for tensor in _numbers_of(model):
        if tensor.dtype != torch.float64:  # which a model chooses where float32 would drift
            tensor.data = tensor.data.float()
    return model.cpu().eval()


def _numbers_of(model: nn.Module) -> list[Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def _is_all_float64(model: nn.Module) -> bool:
    return {tensor.dtype for tensor in _numbers_of(model)} == {torch.float64}


def _widened(signal: Tensor) -> Tensor:
    return signal.to(torch.promote_types(signal.dtype, torch.float64))


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise HoplineError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error
    except Exception as error:  # both readers raise many kinds
        raise HoplineError(
            f"{path} is damaged, or holds Python objects that are unsafe to load.\n"
            "Save only the weights: torch.save(model.state_dict(), path)."
        ) from error


def _load_strictly(model: nn.Module, path: Path) -> None:
    state = _read(path)
    while isinstance(state, Mapping) and (
        key := next((k for k in _NESTED_UNDER if isinstance(state.get(k), Mapping)), None)
    ):
        state = state[key]
    if not isinstance(state, Mapping):
        raise HoplineError(f"{path} holds no state dict.\nSave model.state_dict().")
    wanted = model.state_dict().keys()
    while state and state.keys() != wanted:
        prefix = next(
            (p for p in _WRAPPER_PREFIXES if all(name.startswith(p) for name in state)), None
        )
        if prefix is None:
            break
        state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        details = " ".join(str(error).split("\n", 1)[-1].split())[:400]
        raise HoplineError(f"{path} does not fit the model: {details}\nCheck its args.") from error


def _picked(result: Any, output: Any) -> Tensor:
    if not isinstance(result, Tensor):
        by_number = isinstance(result, Mapping) and isinstance(output, int)
        result = (list(result.values()) if by_number else result)[output]
    return result  # type: ignore[no-any-return]


def _one_by_one(batches: Sequence[Tensor]) -> list[list[Tensor]]:
    """An input of one group, such as a mono side chain, goes into every call."""
    groups = [batch.split(1) for batch in batches]
    return [
        [each[index] if len(each) > 1 else each[0].clone() for each in groups]
        for index in range(max(map(len, groups)))
    ]


class Adapter(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        layout: str,
        out_layout: str | None,
        channels: Sequence[int],
        output: int | str,
    ) -> None:
        super().__init__()
        self.model, self.channels, self.output = model, channels, output
        self.layout, self.out_layout = layout, out_layout or layout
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
        """A model that was written for one item may spread an input over another's batch."""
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
        def letters(layout: str, bins_on_c: bool) -> str:
            return layout.replace("C", "F") if bins_on_c and "F" not in layout else layout

        def arranged(x: Tensor) -> Tensor:
            layout = letters(self.layout, x.shape[2] > 1)
            absent = [axis for axis, letter in enumerate(_AXES) if letter not in layout]
            if any(x.shape[axis] > 1 for axis in absent):
                raise HoplineError(
                    f"layout {self.layout} has no axis for the input's channels or bins."
                )
            return x.permute(*map(_AXES.index, layout), *absent).flatten(len(layout) - 1)

        y = _picked(self.model(*map(arranged, batch)), self.output)
        layout = letters(self.out_layout, framed)
        if y.ndim != len(layout):
            raise HoplineError(
                f"its output has {y.ndim} axes, not those of {self.out_layout}. Set out_layout."
            )
        layout += "".join(letter for letter in _AXES if letter not in layout)
        result: Tensor = y[(..., *[None] * (len(_AXES) - y.ndim))].permute(
            *map(layout.index, _AXES)
        )
        return result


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
        has_batch = "B" in self.layout
        order = ["BCHWT"[not has_batch :].index(letter) for letter in self.layout]
        y = _picked(
            self.model(*((x[None] if has_batch else x).permute(order) for x in videos)), self.output
        )
        if y.ndim != len(self.out_layout):
            raise HoplineError(
                f"its output has {y.ndim} axes, not those of {self.out_layout}. Set out_layout."
            )
        y = y.permute([self.out_layout.index(axis) for axis in "BCHWT" if axis in self.out_layout])
        return y[0] if "B" in self.out_layout else y
