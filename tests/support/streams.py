import itertools
import os

import numpy as np
import pytest
import torch
from torch import nn

import hopline

ON_A_CARD = [pytest.param(f"cuda+{way}", marks=pytest.mark.gpu) for way in ("kernels", "graph")]
# OpenCL takes half a second to compile the smallest Program, so most tests take it only on request.
ON_REQUEST = ["opencl"] if os.environ.get("HOPLINE_TEST_OPENCL") else []
BACKENDS = ["native", "onnx", "torch", *ON_REQUEST, *ON_A_CARD]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
# For slow tests of operations that the quick tests already run on every backend.
_LONG = [pytest.param(name, marks=pytest.mark.long) for name in ("onnx", "torch", *ON_REQUEST)]
native_and_long_on_others = pytest.mark.parametrize("backend", ["native", *_LONG, *ON_A_CARD])


class Net(nn.Module):
    """A function of its layers and then its inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def assert_close(found, wanted, tolerance=1e-4):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.shape == wanted.shape
    peak = np.abs(wanted * 1.0).max()
    assert 0 < peak < np.inf, "the reference says nothing"
    assert np.abs(found * 1.0 - wanted).max() <= tolerance * peak


def random_cuts(length, seed, pieces=6):
    cuts = np.random.default_rng(seed).integers(0, length + 1, pieces)
    return [0, *sorted(cuts.tolist()), length]


def run_chunked(stream, x, axis=-1, out_axis=-1, seed=0):
    stream.reset()
    cuts = random_cuts(x.shape[axis], seed)
    parts = [stream(x.narrow(axis, a, b - a)) for a, b in itertools.pairwise(cuts)]
    return torch.cat([*parts, stream.flush()], out_axis)


def assert_streams(model, x, backend="native", axis=-1, out_axis=None, **options):
    """The stream equals the model, and releases its steps exactly when its delay says."""
    out_axis = axis if out_axis is None else out_axis
    stream = hopline.streamify(model, x, axis, backend=backend, **options)
    assert stream.backend == backend
    if isinstance(model, nn.Module):
        model.eval()
    with torch.no_grad():
        wanted = model(x.clone())
    assert_close(run_chunked(stream, x, axis, out_axis), wanted)

    stream.reset()
    hop = x.narrow(axis, 0, 1).repeat_interleave(stream.hop, axis)
    released = [stream(hop).shape[out_axis] for _ in range(2)]
    while not released[-2]:
        released.append(stream(hop).shape[out_axis])
    assert sum(released) == len(released) * released[-1] - stream.delay
    return stream
