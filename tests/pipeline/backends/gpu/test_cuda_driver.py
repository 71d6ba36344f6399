"""The CUDA side of the generated kernels, as far as it runs without a card."""

import os
import re
import subprocess
import sys

import pytest

import hopline
from hopline import gpu
from hopline.backends import choice
from hopline.backends.gpu import cuda_ways, nvrtc
from hopline.backends.gpu.generated import generate
from hopline.codegen.gpu_passes import GpuTarget
from hopline.sinc import RateChange, block_program

from support.gpu_programs import GRID, ONE_BLOCK, every_function, every_kind
from support.programs import ROOT, require

H100 = GpuTarget.within(block_threads=1024, shared_bytes=48 * 2**10, units=132)


def spilled_bytes(generated, architecture):
    log = nvrtc.compiled(generated.text, architecture).log
    return set(map(int, re.findall(r"(\d+) bytes spill", log)))


@pytest.mark.long
def test_the_real_bindings_drive_a_mock_of_the_driver(tmp_path):
    require("g++")
    folder = ROOT / "tests/support/mock_cuda"
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["g++", "-std=c++20", *library, folder / "driver.cpp"], check=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    settings = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    settings["LD_LIBRARY_PATH"] = str(tmp_path)
    done = subprocess.run(
        [*command, folder / "cases.py"], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_nvrtc_compiles_every_kind_of_nest_and_every_function(architecture):
    for program, target in (
        (every_kind(), ONE_BLOCK),
        (every_kind(), GRID),
        (every_function(), H100),
    ):
        generated = generate(program, target)
        image, log = nvrtc.compiled(generated.text, architecture)
        assert image.startswith(b"\x7fELF")
        assert log.count("Compiling entry function") == len({x.kernel for x in generated.launches})


@pytest.mark.long
@pytest.mark.parametrize(
    ("rate", "architecture"), [(16000, "sm_90"), (48000, "sm_90"), (48000, "sm_75")]
)
def test_denoise_is_one_launch_a_region_and_spills_no_register(rate, architecture):
    plan = hopline.load("denoise").plan_at(rate, 1, "native")
    assert plan.regions
    for region in plan.regions:
        generated = generate(region.lowered(plan.hop).program, H100)
        assert len(generated.launches) == 1
        assert spilled_bytes(generated, architecture) == {0}


@pytest.mark.parametrize(("up", "down", "count"), [(160, 441, 320), (3, 1, 960)])
def test_a_resampler_is_one_launch_and_spills_no_register(up, down, count):
    generated = generate(block_program(RateChange(up, down, 30), 1, count), H100)
    assert len(generated.launches) == 1
    assert spilled_bytes(generated, "sm_90") == {0}


def test_a_card_newer_than_nvrtc_gets_ptx_and_an_older_one_nothing():
    assert [nvrtc.architecture_for(x) for x in (35, 90)] == [None, "sm_90"]
    text = generate(every_kind(), H100).text
    assert b".entry launch0" in nvrtc.compiled(text, nvrtc.architecture_for(990)).image


def test_compiled_kernels_are_cached(monkeypatch):
    text = generate(every_kind(), H100).text
    first = nvrtc.image(text, "sm_90")
    monkeypatch.delattr(nvrtc, "compiled")
    assert nvrtc.image(text, "sm_90") == first


@pytest.fixture
def ways(monkeypatch, tmp_path):
    """Each way's seconds a hop, or the error with which it fails."""
    ways = {}

    def seconds(way):
        if isinstance(ways[way], Exception):
            raise ways[way]
        return ways[way]

    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(gpu, "identity", lambda: "a card")
    monkeypatch.setattr(cuda_ways, "_why_not", lambda way, card: None)
    monkeypatch.setattr(cuda_ways, "start", lambda way, *_: way)
    monkeypatch.setattr(cuda_ways, "_seconds_a_hop", seconds)
    return ways


def test_cuda_takes_the_faster_way_and_times_them_once(ways):
    ways.update(kernels=0.002, graph=0.001)
    assert choice.start("cuda", every_kind()) == "graph"
    ways.update(kernels=0.0005)
    assert cuda_ways.pick(every_kind(), 1, 0, []).why == (
        "torch under a CUDA graph at 1.00 ms a hop, and generated kernels at 2.00"
    )
    assert choice.start("cuda", every_kind(), slots=2) == "kernels"


def test_a_way_that_fails_is_named_and_tried_again_later(ways):
    ways.update(kernels=0.002, graph=RuntimeError("CUDA out of memory"))
    assert cuda_ways.pick(every_kind(), 1, 0, []).why == (
        "generated kernels, since torch under a CUDA graph failed: CUDA out of memory"
    )
    ways.update(graph=0.001)
    assert choice.start("cuda", every_kind()) == "graph"


@pytest.mark.parametrize(
    ("backend", "way"),
    [("cuda+kernels", "kernels"), ("cuda+graph", "graph"), ("cuda+fp16", "graph")],
)
def test_an_option_decides_the_way_without_timing(ways, backend, way):
    assert choice.start(backend, every_kind()) == way
