"""A streaming step as one ONNX file that carries all that a caller needs to run it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from onnx import helper, numpy_helper

from hopline.backends.onnx_backend import OnnxExecutor
from hopline.backends.onnx_graph import state_names, to_onnx
from hopline.program.length import UNKNOWN_END
from hopline.program.streaming import StreamingProgram, input_name, output_name

FORMAT_VERSION = 1


def exported(streaming: StreamingProgram, rate: Fraction, controls: Mapping[str, float]) -> bytes:
    """`rate` is in units a second. `end`, `seed` and live parameters become optional inputs."""
    program, executor = streaming.program, OnnxExecutor(streaming.program, 1)
    model = to_onnx(program, 1)
    for name, value in {"end": UNKNOWN_END, "seed": 0, **controls}.items():
        executor.inputs[name][...] = value
        model.graph.initializer.append(numpy_helper.from_array(executor.inputs[name], name))
    for _ in range(streaming.preroll):
        executor.step()
    state = [
        {
            "input": state_names(name)[0],
            "output": state_names(name)[1],
            "shape": [1, *array.shape],
            "dtype": array.dtype.name,
            "initial": np.nan_to_num(array).tolist() if array.any() else 0,
        }
        for name, array in executor.read_state(0).items()
    ]

    def hertz(steps: int) -> float:
        return float(rate * steps / streaming.hop)

    description = {
        "version": FORMAT_VERSION,
        "inputs": [
            {"name": input_name(index), "hop": port.steps, "rate": hertz(port.steps)}
            for index, port in enumerate(streaming.inputs)
        ],
        "outputs": [
            {
                "name": output_name(index),
                "hop": port.steps,
                "rate": hertz(port.steps),
                "delay": port.delay,
            }
            for index, port in enumerate(streaming.outputs)
        ],
        "state": state,
    }
    helper.set_model_props(model, {"hopline": json.dumps(description)})
    return bytes(model.SerializeToString())
