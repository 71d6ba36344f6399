"""Oclgrind runs kernels in a simulator, which reports data races and accesses out of bounds."""

import os
import subprocess
import sys

import pytest

from hopline.backends.gpu.generated import generate
from hopline.codegen.expressions import RingCursor, TurnCursor
from hopline.codegen.gpu_passes import gpu_schedule
from hopline.codegen.loops import nests_in

from support.gpu_programs import GRID, ONE_BLOCK, every_kind
from support.programs import ROOT, require

SCRIPT = """
import sys
import numpy as np
from hopline.backends import choice
from hopline.backends.gpu import opencl
from hopline.backends.gpu.kernel_executor import KernelExecutor
from support import gpu_programs

target, old, new = sys.argv[1:]
program, device = gpu_programs.every_kind(), opencl.OpenClDevice(opencl.device_numbered(0))
assert "Oclgrind" in device.label
compile_text, device.target = device.compile, getattr(gpu_programs, target)
device.compile = lambda text: compile_text(text.replace(old, new, 1))
found = gpu_programs.results_in_a_pool(KernelExecutor(program, 3, device))
wanted = gpu_programs.results_in_a_pool(choice.start("native", program, 3))
print(all(np.allclose(x, y, 1e-4, 1e-6) for x, y in zip(found, wanted)))
"""


def simulated(target, folder, old="", new=""):
    """With one piece of the kernels' text replaced."""
    require("oclgrind")
    (folder / "oclgrind.icd").write_text("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
    settings = {
        "OCL_ICD_VENDORS": str(folder),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",  # or two threads may write one place, if they agree
        "OCLGRIND_MAX_ERRORS": "3",
        "PYOPENCL_NO_CACHE": "1",
    }
    command = [sys.executable, "-c", SCRIPT, target, old, new]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("target", ["ONE_BLOCK", "GRID"])
def test_there_is_no_race_and_no_access_out_of_bounds(target, tmp_path):
    done = simulated(target, tmp_path)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_missing_barrier_is_reported_as_a_race(tmp_path):
    assert "data race" in simulated("ONE_BLOCK", tmp_path, "BARRIER;", "").stderr


def test_a_slot_past_the_last_is_reported_as_out_of_bounds(tmp_path):
    assert (
        "Invalid "
        in simulated("ONE_BLOCK", tmp_path, "state += slot", "state += (slot + 1)").stderr
    )


@pytest.mark.parametrize("target", [ONE_BLOCK, GRID], ids=["one block", "grid"])
def test_the_simulated_program_has_every_kind_of_nest(target):
    nests = list(nests_in(gpu_schedule(every_kind(), target).body))
    accesses = [read for nest in nests for read in nest.accesses]
    tiled_axes = {sum(axis.tile > 1 for axis in nest.axes) for nest in nests}
    assert tiled_axes >= ({0, 1, 2} if target is ONE_BLOCK else {0, 1})
    assert {type(cursor) for read in accesses for cursor in read.cursors} == {
        RingCursor,
        TurnCursor,
    }
    assert {nest.fold.kind for nest in nests if nest.fold} == {"sum", "max"}
    assert any(read.row for read in accesses)
    assert any(nest.fold and nest.fold.extents == (7,) and nest.into.offset for nest in nests)
    generated = generate(every_kind(), target)
    if target is ONE_BLOCK:
        assert len(generated.launches) == 1
        assert "(on_chip + " in generated.text and "(scratch + " in generated.text
    else:
        assert max(x.blocks for x in generated.launches) > 1
        assert max(x.turn for x in generated.launches) == 5  # of two loops, one inside the other
