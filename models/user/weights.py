"""Loads a user's weights into their module, from the kinds of file that training scripts write."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hopline.errors import HoplineError

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "state")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # from DataParallel and torch.compile


def float_tensors(model: nn.Module) -> list[Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def for_inference(model: nn.Module) -> nn.Module:
    """Changes it in place: to the CPU, to evaluation mode, and from half precision to float32."""
    for tensor in float_tensors(model):
        if tensor.dtype != torch.float64:  # a model chooses float64 where float32 would drift
            tensor.data = tensor.data.float()
    return model.cpu().eval()


def load_weights(model: nn.Module, path: Path) -> None:
    """Every weight must match."""
    state = _state_dict_in(_read(path))
    if not isinstance(state, Mapping):
        raise HoplineError(f"{path} holds no state dict.\nSave model.state_dict().")
    try:
        model.load_state_dict(_without_prefixes(state, model.state_dict().keys()))
    except RuntimeError as error:
        details = " ".join(str(error).split("\n", 1)[-1].split())[:400]
        raise HoplineError(f"{path} does not fit the model: {details}\nCheck its args.") from error


def _read(path: Path) -> Any:
    try:
        # The suffix cannot tell us: stored graphs name safetensors files that end in .pt or .bin.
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


def _state_dict_in(checkpoint: Any) -> Any:
    """A training checkpoint holds the weights under some key, beside the optimiser's state."""
    if isinstance(checkpoint, Mapping):
        for key in _NESTED_UNDER:
            if isinstance(checkpoint.get(key), Mapping):
                return _state_dict_in(checkpoint[key])
    return checkpoint


def _without_prefixes(state: Mapping[str, Any], wanted: Collection[str]) -> Mapping[str, Any]:
    """A model that was saved inside a wrapper has that wrapper's name before each of its own."""
    if not state or set(state) == set(wanted):
        return state
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in state):
            unwrapped = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
            return _without_prefixes(unwrapped, wanted)
    return state
