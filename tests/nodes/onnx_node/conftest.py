import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from support.graphs import load


@pytest.fixture
def model(tmp_path):
    """Saves a model in ONNX's text form. Each keyword is a constant."""

    def save(signature, body, **constants):
        header = '<ir_version: 9, opset_import: ["": 18]>'
        parsed = parser.parse_model(f"{header} g {signature} {{ {body} }}")
        for name, value in constants.items():
            parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        onnx.save(parsed, tmp_path / "m.onnx")

    return save


@pytest.fixture
def graph(tmp_path):
    return lambda settings, before="", after="": load(
        tmp_path, f"{before}m: {{type: onnx, path: m.onnx, {settings}}}{after}"
    )
