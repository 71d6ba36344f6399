"""Tests that `test_cuda_driver.py` runs in a process of their own, where the driver is the mock."""

import ctypes
import dataclasses
import gc
import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import hopline
from hopline import gpu
from hopline.backends import choice
from hopline.backends.gpu import cuda_driver, dialects, nvrtc
from hopline.backends.gpu.kernel_executor import KernelExecutor

from support.gpu_programs import every_kind, results_in_a_pool
from support.graphs import load, noise, streamed
from support.streams import assert_close

FILTERS = "low: {type: highpass, hz: 200}\nquiet: {type: gain, db: -6}"


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name)


@pytest.fixture(autouse=True)
def compiled_for_this_cpu(monkeypatch, tmp_path_factory):
    def image(text, architecture):
        assert architecture == "sm_90"
        path = tmp_path_factory.getbasetemp() / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
        shim = Path(__file__).with_name("kernel_shim.h")
        build = ["g++", "-std=c++20", "-shared", "-fPIC", "-include", shim, "-o", path]
        if not path.exists():
            source = dialects.CUDA + text
            subprocess.run([*build, "-xc++", "-"], input=source, text=True, check=True)
        return bytes(path) + b"\0"

    monkeypatch.setattr(nvrtc, "image", image)
    # torch's way must not start, even where torch was built for CUDA.
    monkeypatch.setattr(torch.version, "cuda", None)


def test_the_cards_are_listed():
    assert gpu.identity() == f"CUDA 13000: Card0 ({'00' * 16}), Card1 ({'01' * 16})"
    with pytest.raises(hopline.HoplineError, match="there is no CUDA device 2, only 0, 1"):
        hopline.load("copy").plan(backend="cuda:2")


@pytest.mark.parametrize("most_block_work", [2**21, 200])
def test_the_cuda_text_gives_the_cpus_results(most_block_work):
    program, device = every_kind(), cuda_driver.CudaDevice(1)
    device.target = dataclasses.replace(device.target, most_block_work=most_block_work)
    found = results_in_a_pool(KernelExecutor(program, 3, device))
    for pair in zip(found, results_in_a_pool(choice.start("native", program, 3)), strict=True):
        assert_close(*pair)


def test_a_hop_is_one_launch_and_one_wait_with_pinned_copies_on_any_thread(tmp_path):
    graph, x = load(tmp_path, FILTERS), noise(20 * 32)
    (region,) = graph.plan(16000, backend="cuda")["regions"]
    assert "generated kernels, since PyTorch" in region["why"]
    counters = [counter(name) for name in ("launches", "waits", "pageable_copies")]
    with graph.open(16000, backend="cuda") as stream, ThreadPoolExecutor(1) as other_thread:
        for each in counters:
            each.value = 0
        y = other_thread.submit(stream.push, x).result()
        assert [each.value for each in counters] == [20, 20, 0]
    assert_close(y, streamed(graph, x, 16000))


def test_all_that_the_driver_made_is_freed_also_when_its_memory_is_full():
    gc.collect()
    program, before = every_kind(), counter("allocations").value
    choice.start("cuda", program, 2).step()
    with pytest.raises(hopline.HoplineError, match=r"(?s)OUT_OF_MEMORY.*fewer streams"):
        choice.start("cuda", program, 10**6)
    gc.collect()
    assert counter("allocations").value == before


def test_a_lost_card_ends_the_stream_with_its_cause(tmp_path):
    graph, x = load(tmp_path, FILTERS), noise(320)
    with graph.open(16000, backend="cuda:1") as stream:
        assert_close(stream.push(x), streamed(graph, x, 16000))
        counter("is_lost").value = 1
        try:
            with pytest.raises(hopline.RunError, match=r"CUDA device 1 failed.*ILLEGAL_ADDRESS"):
                stream.push(np.zeros(320, "f"))
        finally:
            counter("is_lost").value = 0
