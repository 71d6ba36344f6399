"""What `make gpu` runs on a card, and how much of that can be tried without one."""

import subprocess
import sys

import pytest

import hopline
from hopline.tools.bench import gpu

from support.graphs import noise, streamed
from support.programs import ROOT
from support.streams import assert_close


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda+kernels", "cuda+graph"])
@pytest.mark.parametrize("name", ["denoise", "denoise-fast", "widen", "binaural"])
def test_a_gpu_agrees_with_the_cpu(name, backend):
    graph, x = hopline.load(name), noise(8000)
    assert_close(
        streamed(graph, x, 16000, backend=backend), streamed(graph, x, 16000, backend="native")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["upscale", "video-denoise"])
def test_a_gpu_agrees_with_the_cpu_on_video(name):
    assert (
        "within"
        in hopline.testing.check(hopline.load(name), rate=30, size=(64, 48))["cuda backend"]
    )


@pytest.mark.gpu
def test_onnx_runtimes_cuda_provider_agrees_with_the_cpu():
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    denoise, x = hopline.load("denoise", steps=2), noise(8000)
    assert_close(
        streamed(denoise, x, 16000, backend="onnx-cuda"), streamed(denoise, x, 16000), 1e-3
    )


@pytest.mark.long
def test_the_gpu_benchmark_runs_small_on_the_cpu():
    rows = {
        row["case"]: row
        for row in gpu.run(
            ["native", "torch", "torch+bf16", "cuda:9"], 4, (3,), (32, 24), hops=2, compiles=False
        )
    }
    assert float(rows["denoise: torch"]["error"]) < 1e-3
    assert (
        rows["3 denoise streams: torch"]["p99 ms"]
        > 0
        < rows["video-denoise, 32×24: native"]["× eager"]
    )
    assert "cannot run" in rows["denoise: cuda:9"]["error"]
    assert 0 < float(rows["backbone, 5 calls: torch+bf16"]["error"]) < 1


@pytest.mark.long
def test_what_make_gpu_runs_needs_no_media_library():
    folders = next(
        line
        for line in (ROOT / "Makefile").read_text().splitlines()
        if line.startswith("GPU_TESTS")
    )
    script = (
        "import sys, pytest\n"
        "sys.modules.update(dict.fromkeys(['av', 'sounddevice', 'cv2', 'h5py', 'pyopencl']))\n"
        "import hopline, hopline.tools.cli\n"
        "[hopline.load(name) for name in ('denoise', 'binaural', 'upscale', 'copy')]\n"
        f"sys.exit(pytest.main(['-q', '--collect-only', '-m', 'gpu', *{folders.split()[2:]}]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
