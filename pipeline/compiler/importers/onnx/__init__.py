"""Imports an ONNX file as a module that runs its operators with torch calls."""

from hopline.compiler.importers.onnx import (  # noqa: F401  (each registers its operators)
    control_flow,
    elementwise,
    indexing,
    layers,
    recurrent,
    resizing,
    shapes,
    signals,
)
from hopline.compiler.importers.onnx.reading import load_onnx

__all__ = ["load_onnx"]
