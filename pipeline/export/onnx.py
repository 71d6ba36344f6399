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


def exported(
    streaming: StreamingProgram, rate: Fraction, controls: Mapping[str, float], notice: str
) -> bytes:
    """`rate` is in units a second. `end`, `seed` and live parameters become optional inputs.

    `notice` has the licences and credits.
    """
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
    # A viewer shows each key by itself, and a caller can read these with no JSON parser.
    first_input, first_output = streaming.inputs[0], streaming.outputs[0]
    plain = {
        "rate": f"{hertz(first_input.steps):.10g}",
        "hop": str(first_input.steps),
        "delay": str(first_output.delay),
        "notice": notice,
    }
    helper.set_model_props(model, {"hopline": json.dumps(description), **plain})
    return bytes(model.SerializeToString())
