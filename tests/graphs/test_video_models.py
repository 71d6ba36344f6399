import numpy as np
import pytest

import hopline
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.scoring import video

from support.programs import DATA, needs_data, require
from support.video import psnr, scene

each_model = pytest.mark.parametrize("name", ["upscale", "video-denoise"])


def damaged(name, clean, seed=0):
    if name == "upscale":
        return video.halved(clean.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    return (
        (clean + np.random.default_rng(seed).normal(0, 15, clean.shape))
        .clip(0, 255)
        .astype(np.uint8)
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [("upscale", {}), ("upscale", {"steps": 3}), ("video-denoise", {})],
    ids=str,
)
def test_it_streams_as_it_runs_offline_at_an_odd_size(name, settings):
    assert "within" in check(hopline.load(name, **settings), rate=30, size=(37, 21))["offline"]


@each_model
def test_a_single_pixel_keeps_its_colour(name):
    x = np.full((3, 1, 1, 3), (200, 90, 30), np.uint8)
    assert abs(hopline.load(name).process(x, 30).astype(int) - x).max() <= 2


@each_model
def test_a_scene_cut_leaves_nothing_of_the_scene_before(name):
    graph = hopline.load(name)
    before, after = (damaged(name, scene(6, 128, 96, seed)) for seed in (1, 2))
    fresh = graph.process(after, 30)
    assert np.array_equal(graph.process(np.concatenate([before, after]), 30)[6:], fresh)
    assert not np.array_equal(
        graph.process(after[3:], 30), fresh[3:]
    )  # within a scene, it remembers


@each_model
@pytest.mark.parametrize("speed", [0, 1])
@pytest.mark.long
def test_quality_does_not_drift_over_ten_thousand_frames(name, speed):
    clean, scores = scene(64 + 128, speed=speed), []  # one whole turn of the pan
    given = damaged(name, clean)
    with hopline.load(name).open(30, size=given.shape[2:0:-1]) as stream:
        while len(scores) * len(clean) < 10000:
            scores.append(psnr(clean[16:], stream.push(given)[16:]))
    assert min(scores) > scores[0] - 0.1 > 27


def test_clean_video_is_spared():
    clean = scene(8, 128, 96)
    assert psnr(clean, hopline.load("video-denoise").process(clean, 30)) > 35


@needs_data
@pytest.mark.long
def test_upscale_beats_lanczos_and_itself_without_the_past():
    ours, alone = (
        scoring.means(list(scoring.cases(hopline.load("upscale", past=past), DATA / "video/test")))
        for past in (True, False)
    )
    assert ours["output"]["psnr"] > max(ours["Lanczos"]["psnr"] + 1, alone["output"]["psnr"])


@needs_data
@pytest.mark.long
def test_video_denoise_beats_hqdn3d_at_its_best():
    require("ffmpeg")
    white = {"psnr": video.CAMERAS["psnr"]}
    cases = video.cases(hopline.load("video-denoise"), DATA / "video/test", "auto", white)
    means = scoring.means(list(cases))
    assert means["output"]["psnr"] > means["hqdn3d"]["psnr"] + 1 > means["input"]["psnr"] + 8
