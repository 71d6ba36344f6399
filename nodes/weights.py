"""The parameter that names a trained model."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import suggest
from hopline.graph.node import locate
from hopline.models.header import shipped_models


def _weights_file(model: str, info: ValidationInfo) -> str:
    shipped = shipped_models()
    path = shipped.get(model) or locate(model, info)
    if not path.is_file():
        raise ValueError(f"there is no such file or shipped model. {suggest(model, shipped)[:-1]}")
    return str(path)


Weights = Annotated[str, AfterValidator(_weights_file), Field(validate_default=True)]


def digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
