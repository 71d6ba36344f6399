"""`Graph.check` finds what does not fit, and compiles nothing."""

import os
import subprocess
import sys

import pytest

import hopline

from support.graphs import load


def test_it_needs_neither_torch_nor_llvm_nor_the_cache(tmp_path):
    code = (
        "import sys, hopline\n"
        "spec = hopline.load('denoise').check(44100, 2)['output']\n"
        "print(spec.rate, spec.channels, {'torch', 'llvmlite'} & set(sys.modules))"
    )
    environment = os.environ | {"HOPLINE_CACHE": str(tmp_path / "cache")}
    said = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert said == "44100 2 set()\n"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a: {type: istft}", "node 'a' needs spectrum, but 'input' gives audio"),
        ("a: {type: gain}\nb: {type: gain, from: input}", "nothing reads node 'a'"),
    ],
)
def test_it_names_the_node_that_does_not_fit(nodes, message, tmp_path):
    with pytest.raises(hopline.HoplineError, match=message):
        load(tmp_path, nodes).check(8000)
