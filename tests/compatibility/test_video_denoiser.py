"""In version 1, `video-denoise` was a U-Net. What was stored with it goes on with that model."""

import pytest
import torch

import hopline
from hopline.models import storage
from hopline.models.header import shipped_models
from hopline.models.migrations import weights_in_version_1
from hopline.testing import check
from hopline.tools.train.optimiser import Optimiser

from support.commands import invoke
from support.video import make

FORMER = weights_in_version_1(str(shipped_models()["video-denoise"]))
TRAIN = ("train", "video-denoise", "--video", "videos", "--batch", 1, "--device", "cpu")


@pytest.fixture(autouse=True)
def in_a_folder_with_videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "videos").mkdir()
    make(tmp_path / "videos/a.mp4", "testsrc2=s=160x160:d=0.5")


def assert_went_on_from(model, path):
    trained = storage.load(path)
    assert trained.config == model.config
    assert 0 < (trained.head.weight - model.head.weight).abs().max() < 0.02


@pytest.mark.long
def test_its_weights_stream_as_they_run_offline_at_an_odd_size():
    graph = hopline.load("video-denoise", model=FORMER)
    assert "within" in check(graph, rate=30, size=(37, 21))["offline"]


def test_its_weights_are_fine_tuned(tmp_path):
    invoke(*TRAIN, "--from", FORMER, "--steps", 1)
    assert_went_on_from(storage.load(FORMER), tmp_path / "video-denoise.safetensors")


@pytest.mark.parametrize(
    ("options", "identity"),
    [((), "--size small --backbone conv"), (("--from", "video-denoise"), "--from video-denoise")],
)
def test_its_checkpoint_resumes(options, identity, tmp_path):
    model = storage.load(FORMER)
    checkpoint = {
        "version": 1,
        "started_with": f"video-denoise {identity} --seed 0",
        "done": {"predictor": 50},
        "model": model.state_dict(),
        "optimisers": [Optimiser(model).state_dict()],
    }
    torch.save(checkpoint, tmp_path / "video-denoise.safetensors.checkpoint")
    invoke(*TRAIN, *options, "--steps", 51)
    assert_went_on_from(model, tmp_path / "video-denoise.safetensors")
