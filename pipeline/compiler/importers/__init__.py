"""Turns a saved model into an offline module, which the compiler then treats like any other."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hopline.compiler.importers.exported import ExportedModel, is_fixed_export
from hopline.compiler.importers.torchscript import ScriptedModel
from hopline.errors import HoplineError

TensorNames = str | Sequence[str] | None

_ONLY_ONNX = (
    "inputs and outputs cut a part out of an .onnx file, and this model is none.\nLeave them out."
)


def as_module(model: Any, inputs: TensorNames = None, outputs: TensorNames = None) -> Any:
    """Loads a path, and frees the length of what `torch.export` made. Others stay as they are."""
    if isinstance(model, str | os.PathLike):
        return load_model(model, inputs, outputs)
    if inputs is not None or outputs is not None:
        raise HoplineError(_ONLY_ONNX)
    if isinstance(model, torch.export.ExportedProgram):
        return ExportedModel(model.module())
    # A dynamic export's module streams as it is, and state that was saved from it names its layers.
    return ExportedModel(model) if is_fixed_export(model) else model


def load_model(
    path: str | os.PathLike[str], inputs: TensorNames = None, outputs: TensorNames = None
) -> nn.Module:
    """The model in an ONNX, `torch.export` or TorchScript file.

    `inputs` and `outputs` name the tensors between which to cut a part out of an ONNX file.
    """
    path = Path(path).expanduser()
    try:
        # The suffix decides this, so that a file which looks like ONNX can never run code.
        if path.suffix.lower() == ".onnx":
            from hopline.compiler.importers.onnx import load_onnx

            return load_onnx(path, _listed(inputs), _listed(outputs))
        if inputs is not None or outputs is not None:
            raise HoplineError(_ONLY_ONNX)
        return _load_archive(path)
    except OSError as error:
        raise HoplineError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from error


def _listed(names: TensorNames) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)


def _load_archive(path: Path) -> nn.Module:
    """Both of torch's formats are zip archives, and people give them any suffix."""
    with path.open("rb") as file:
        members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        names = {Path(member).name for member in members}
        is_script = "constants.pkl" in names
        if not is_script and not names & {"archive_format", "serialized_exported_program.json"}:
            raise HoplineError(
                f"{path} is not a whole model: an .onnx file, a .pt2 file or TorchScript.\n"
                "If it holds only weights, make the module in Python and load them into it."
            )
        file.seek(0)
        try:
            loaded: Any = torch.jit.load(file, "cpu") if is_script else torch.export.load(file)
        except Exception as error:  # both readers raise many kinds
            raise HoplineError(
                f"torch {torch.__version__} cannot load {path}: {str(error).strip()[:400]}\n"
                "Save it again with this version of torch, from a model on the CPU."
            ) from error
    return ScriptedModel(loaded) if is_script else ExportedModel(loaded.module())
