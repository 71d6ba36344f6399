"""The trainer, on a user's own module."""

import numpy as np
import pytest
from safetensors.torch import load_file

import hopline
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

BRIEFLY = ("--batch", 2, "--device", "cpu")
OWN_MODULES = """
import torch
from torch import nn


class Filter(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ConstantPad1d((8, 0), 0.0), nn.Conv1d(1, 1, 9))


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Sequential(nn.Linear(769, 8), nn.Linear(8, 769))

    def forward(self, spectrum):
        return spectrum * self.gains(spectrum.abs()).sigmoid()


class PartlyFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(1, 4, 1, bias=False), nn.Conv1d(4, 1, 1, bias=False))
        nn.init.ones_(self[0].weight).requires_grad_(False)
        nn.init.ones_(self[1].weight)


class Shortens(nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 9)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"), [("Filter", []), ("Mask", ["--layout", "BTF", "--rate", 48000])]
)
def test_your_own_module_learns_and_runs_in_the_graph_written_for_it(
    name, options, command, tmp_path
):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    (tmp_path / "out").mkdir()
    speech, errors = read_mono(CLIP, 22050)[:44100], []
    for steps in (1, 25):
        path = tmp_path / f"out/{steps}.safetensors"
        own = ("--module", f"{tmp_path}/net.py:{name}", *options, "--steps", steps)
        command(
            "train", "denoise", *own, "--speech", "speech", "--noise", "noise", *BRIEFLY, "-o", path
        )
        cleaned = hopline.load(path.with_suffix(".yaml")).process(speech, 22050)
        errors.append(np.linalg.norm(cleaned - speech))
    assert errors[1] < errors[0]
    assert not list((tmp_path / "out").glob("*.decoded"))


def test_weights_that_you_froze_stay_as_they_are(command, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    own = ("--module", f"{tmp_path}/net.py:PartlyFrozen", "--steps", 2, *BRIEFLY)
    command("train", "widen", "--speech", "speech", *own, "-o", path := tmp_path / "a.safetensors")
    weights = load_file(path)
    assert (weights["0.weight"] == 1).all() and (weights["1.weight"] != 1).all()


def test_a_module_that_does_not_fit_is_told_why(command, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    for name, message in (("Shortens", "turns .* into"), ("Mask", "set --layout")):
        own = ("--module", f"{tmp_path}/net.py:{name}", "-o", tmp_path / "out.safetensors")
        with pytest.raises(hopline.HoplineError, match=message):
            command("train", "widen", "--speech", "speech", *own)
