"""The parameter that names a trained model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import HoplineError, suggest
from hopline.graph.node import Node, Specs, locate
from hopline.models.flow.tasks import FlowConfig
from hopline.models.header import read_header, shipped_models
from hopline.models.hub import is_hub_name
from hopline.models.migrations import weights_in_version_1


def _weights_file(model: str, info: ValidationInfo) -> str:
    shipped = shipped_models()
    path = shipped.get(model) or locate(model, info)
    if not path.is_file():
        raise ValueError(f"there is no such file or shipped model. {suggest(model, shipped)[:-1]}")
    return str(path)


WeightsFile = Annotated[str, AfterValidator(_weights_file)]
Weights = Annotated[WeightsFile, Field(validate_default=True)]


def flow_config(path: str) -> FlowConfig:
    try:
        return FlowConfig.from_json(read_header(Path(path), "flow")[1])
    except (KeyError, TypeError, ValueError) as error:
        raise HoplineError(
            f"{path} does not fit this version's flow model: {error}\n"
            "Upgrade Hopline, or train it again."
        ) from error


def with_weights_of_version_1(node: Node, parameter: str) -> Node:
    """`node`, or a copy in which the shipped model that `parameter` names is the former one."""
    path = getattr(node, parameter)
    if (former := weights_in_version_1(path)) == path:
        return node
    changed = dataclasses.replace(node, **{parameter: former})
    changed.name = node.name
    return changed


class PreparesForModel(Node):
    """A node before a flow model, which can take its numbers from that model's header."""

    for_model: WeightsFile | None = None
    """Take the sample rate or the frames that this flow model needs, from its weights file."""

    @functools.cached_property
    def _header(self) -> FlowConfig | None:
        return flow_config(self.for_model) if self.for_model else None

    def _model_config(self, inputs: Specs) -> FlowConfig | None:
        return self._header and self._header.for_input_at(inputs["in"].rate)

    def fingerprint(self) -> str:
        return repr(self._header)

    def as_in_version_1(self) -> Node:
        return with_weights_of_version_1(self, "for_model") if self.for_model else self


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
