import subprocess
import sys

import pytest
import torch

import hopline
from hopline import gpu
from hopline.backends import onnx_session
from hopline.backends.cpu.machine import host_target

from support.streams import assert_close

DOUBLING_THE_SMALLEST_FLOAT = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnx.parser
from hopline.backends.onnx_session import open_session

thread = ThreadPoolExecutor(1)
thread.submit(int).result()
text = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Add(x, x) }'
session = open_session(onnx.parser.parse_model(text).SerializeToString())

def doubled():
    binding = session.io_binding()
    binding.bind_cpu_input("x", tiny := np.array([1], np.uint32).view("f"))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return [int(y.view(np.uint32)[0]) for y in (binding.copy_outputs_to_cpu()[0], tiny + tiny)]

print(*doubled(), *thread.submit(doubled).result())
"""


@pytest.mark.skipif(not host_target().is_x86, reason="other CPUs take denormals at full speed")
def test_denormals_are_flushed_inside_a_step_on_any_thread_and_nowhere_else():
    """In a process of its own, since ONNX Runtime's own option acts only in the first session."""
    printed = subprocess.check_output(
        [sys.executable, "-c", DOUBLING_THE_SMALLEST_FLOAT], text=True
    )
    assert printed.split() == ["0", "2", "0", "2"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.double().relu() + 1e-50).log().float(),
        lambda x: ((x.double().abs() * (1 + 1e-10) - x.double().abs()) * 1e10).float(),
    ],
    ids=["sum", "product"],
)
def test_a_float64_scalar_that_float32_would_round_away_still_counts(function):
    x = torch.linspace(-1, 1, 64)[None]
    assert_close(hopline.streamify(function, x, hop=8, backend="onnx")(x), function(x))


def test_a_cuda_library_that_does_not_load_is_named_with_the_command_that_brings_it(
    monkeypatch, capsys
):
    """The stand-ins do what the GPU build does without cuBLAS: print, and take the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession
    providers = [*onnx_session.PROVIDERS.values()]
    monkeypatch.setattr(gpu, "identity", lambda: "a card")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(session, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(session, "get_providers", lambda _: providers[:1])
    monkeypatch.setattr(
        onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13"), False
    )
    monkeypatch.setattr(
        onnx_session, "_load_cuda_libraries", onnx_session._load_cuda_libraries.__wrapped__
    )
    with pytest.raises(
        hopline.HoplineError, match=r"libcublas.so.13.\n.*onnxruntime-gpu\[cuda,cudnn\]"
    ):
        onnx_session.open_session(b"", "cuda")
    assert not capsys.readouterr().out  # which may be a pipe of audio
