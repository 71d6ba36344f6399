"""The parameter that names a trained model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import HoplineError, suggest
from hopline.graph.node import locate
from hopline.models.header import shipped_models
from hopline.models.hub import is_hub_name


def _weights_file(model: str, info: ValidationInfo) -> str:
    shipped = shipped_models()
    path = shipped.get(model) or locate(model, info)
    if not path.is_file():
        raise ValueError(f"there is no such file or shipped model. {suggest(model, shipped)[:-1]}")
    return str(path)


Weights = Annotated[str, AfterValidator(_weights_file), Field(validate_default=True)]


def _any_model(model: str, info: ValidationInfo) -> str:
    """A file or a folder wins over a name on the hub."""
    path = locate(model, info)
    if model not in shipped_models() and path.is_dir():
        return str(path)
    return model if is_hub_name(model) and not path.exists() else _weights_file(model, info)


AnyModel = Annotated[str, AfterValidator(_any_model), Field(validate_default=True)]


def require_same_weights(saved: Mapping[str, Any], ours: str, node: str) -> None:
    """For `restore`, where `save` put a digest under "weights"."""
    if str(saved["weights"]) != ours:
        raise HoplineError(
            f"this state was saved with other weights in node '{node}'.\n"
            "Load it into the graph that saved it, or start a new stream."
        )
