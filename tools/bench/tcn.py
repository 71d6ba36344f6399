"""The benchmark's causal TCN, and streaming forms of it written by hand as fair peers."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from hopline.backends.onnx_graph import IR_VERSION, OPSET
from hopline.backends.onnx_session import open_session
from hopline.program.value import Array
from hopline.tools.bench.timing import Contender

BINS, WIDTH = 257, 96
DILATIONS = (1, 2, 4, 8, 16, 32) * 2


class Tcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(BINS, WIDTH, 1), nn.Conv1d(WIDTH, BINS, 1)
        self.wide = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 3, dilation=gap) for gap in DILATIONS)
        self.point = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 1) for _ in DILATIONS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for wide, point, gap in zip(self.wide, self.point, DILATIONS, strict=True):
            x = x + point(wide(F.pad(x, (2 * gap, 0))).relu())
        return self.last(x).sigmoid()  # type: ignore[no-any-return]


def eager_with_caches(model: Tcn) -> Contender:
    caches = [torch.zeros(1, WIDTH, 2 * gap) for gap in DILATIONS]

    @torch.inference_mode()
    def step(hop: Array) -> Array:
        x = model.first(torch.from_numpy(hop))
        for index, (wide, point) in enumerate(zip(model.wide, model.point, strict=True)):
            window = torch.cat([caches[index], x], 2)
            caches[index] = window[..., 1:]
            x = x + point(wide(window).relu())
        return model.last(x).sigmoid().numpy()  # type: ignore[no-any-return]

    return step


def _onnx_model(model: Tcn) -> bytes:
    """Convolutions as matrix products over time-major caches: ONNX Runtime's fastest form."""
    nodes, tensors, names = [], [], map("v{}".format, itertools.count())

    def node(op: str, *inputs: Any, name: str = "", **attrs: Any) -> str:
        given = []
        for each in inputs:
            if not isinstance(each, str):
                tensors.append(numpy_helper.from_array(np.array(each), next(names)))
            given.append(each if isinstance(each, str) else tensors[-1].name)
        nodes.append(helper.make_node(op, given, [name := name or next(names)], **attrs))
        return name

    def layer(conv: Any, x: str) -> str:
        return node(
            "Gemm",
            x,
            conv.weight.detach().permute(2, 1, 0).flatten(0, 1).numpy(),
            conv.bias.detach().numpy(),
        )

    x = layer(model.first, "x")
    for index, gap in enumerate(DILATIONS):
        window = node("Concat", f"old{index}", x, axis=0)
        node("Slice", window, [1], [2 * gap + 1], name=f"new{index}")
        taps = node("Gather", window, [[0, gap, 2 * gap]])
        hidden = node("Relu", layer(model.wide[index], node("Flatten", taps)))
        x = node("Add", x, layer(model.point[index], hidden))
    node("Sigmoid", layer(model.last, x), name="y")

    def ports(signal: str, cache: str) -> list[Any]:
        shapes = {signal: (1, BINS)} | {
            f"{cache}{i}": (2 * gap, WIDTH) for i, gap in enumerate(DILATIONS)
        }
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    graph = helper.make_graph(nodes, "tcn", ports("x", "old"), ports("y", "new"), tensors)
    return bytes(
        helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
        ).SerializeToString()
    )


def onnx_with_bound_state(model: Tcn) -> Contender:
    from onnxruntime import OrtValue

    session, wrap = open_session(_onnx_model(model)), OrtValue.ortvalue_from_numpy
    x, y = np.zeros((2, 1, BINS), np.float32)
    caches = [[wrap(np.zeros((2 * gap, WIDTH), np.float32)) for gap in DILATIONS] for _ in range(2)]
    bindings = [session.io_binding() for _ in caches]
    for binding, old, new in zip(bindings, caches, caches[::-1], strict=True):
        binding.bind_ortvalue_input("x", wrap(x))
        binding.bind_ortvalue_output("y", wrap(y))
        for index in range(len(DILATIONS)):
            binding.bind_ortvalue_input(f"old{index}", old[index])
            binding.bind_ortvalue_output(f"new{index}", new[index])
    turns = itertools.cycle(zip(bindings, caches, strict=True))  # which also keeps the caches alive

    def step(hop: Array) -> Array:
        x[...] = hop[..., 0]
        session.run_with_iobinding(next(turns)[0])
        return y

    return step
