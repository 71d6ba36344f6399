"""Which backend a name gives, and which names are refused."""

import pytest
import torch
from torch import nn

import hopline

from support.streams import Net, assert_close


def test_an_operation_without_a_rule_falls_back_to_torch_and_says_so():
    model, x = (
        Net(lambda conv, x: conv(x).sort(1).values, nn.Conv1d(3, 5, 3)),
        torch.randn(1, 3, 40),
    )
    with pytest.warns(hopline.HoplineWarning, match="only torch has sort"):
        stream = hopline.streamify(model, x)
    assert stream.backend == "torch"
    assert_close(torch.cat([stream(x), stream.flush()], -1), model(x).detach())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("backend", ["cuda", "onnx-cuda"])
def test_a_gpu_backend_never_falls_to_the_cpu(backend):
    with pytest.raises(hopline.HoplineError, match="cuda"):
        hopline.streamify(nn.Tanh(), torch.zeros(1, 9), backend=backend)


@pytest.mark.parametrize("backend", ["native+bf16", "cuda+fp61", "torch+fp16+bf16"])
def test_a_wrong_option_is_refused(backend):
    with pytest.raises(hopline.HoplineError, match="fp16"):
        hopline.load("copy").plan(backend=backend)


@pytest.mark.parametrize(
    "backend", ["native:0", "cuda:", "opencl:-1", "cuda+kernels+fp16", "opencl+fp16"]
)
def test_a_wrong_device_or_option_is_refused(backend):
    with pytest.raises(hopline.HoplineError, match="there is no backend"):
        hopline.load("copy").plan(backend=backend)
