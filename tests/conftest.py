import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from support.programs import DATA, require_opencl

torch.set_num_threads(1)
# Some tests import ONNX Runtime themselves, and it would report usage to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# NVIDIA's libraries do not exist for macOS.
collect_ignore_glob = ["*/test_cuda_driver.py"] if sys.platform == "darwin" else []


def pytest_collection_finish():
    """By now, imports have made many lasting objects. Each garbage collection would walk them all."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read the user's cache. The workers of one run share theirs, and so do the runs
    that are given the same HOPLINE_TEST_CACHE.
    """
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    run = Path(os.environ.get("HOPLINE_TEST_CACHE", run))
    os.environ["HOPLINE_CACHE"] = str(run / "cache")
    os.environ["POCL_CACHE_DIR"] = str(run / "pocl")


@pytest.fixture(scope="session")
def some_speech(tmp_path_factory):
    """A quarter of the test speech, for the scores that are slow to take."""
    folder, whole = tmp_path_factory.mktemp("speech"), DATA / "speech/test"
    lines = (whole / "transcripts.tsv").read_text().splitlines()[::4]
    for name in (line.partition("\t")[0] for line in lines):
        (folder / name).symlink_to(whole / name)
    (folder / "transcripts.tsv").write_text("\n".join(lines))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def opencl_driver(request, private_cache):
    if "opencl" in request.node.nodeid:
        require_opencl()


@pytest.fixture(scope="session", autouse=True)
def programs_hear_ctrl_c():
    """A shell starts background jobs with Ctrl-C ignored, and our programs would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def short_loop_searches(monkeypatch):
    """Looking for turns that change late, or for a long pattern, takes seconds for each model."""
    monkeypatch.setattr("hopline.compiler.tracing.loops.rolling._CALLS_TO_CHECK", 2**11)
    monkeypatch.setattr("hopline.compiler.tracing.loops.rolling._MOST_CALLS_TO_RETRY", 0)
