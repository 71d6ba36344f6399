import numpy as np
import pytest

import hopline
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.scoring import video

from support.programs import DATA, needs_data
from support.video import psnr, scene


def halved(frames):
    return video.halved(frames.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


@pytest.mark.parametrize("steps", [1, pytest.param(3, marks=pytest.mark.long)])
def test_it_streams_as_it_runs_offline_at_an_odd_size(steps):
    graph = hopline.load("upscale", steps=steps)
    assert "within" in check(graph, rate=30, size=(37, 21))["offline"]


@pytest.mark.long
def test_a_single_pixel_keeps_its_colour():
    x = np.full((3, 1, 1, 3), (200, 90, 30), np.uint8)
    assert abs(hopline.load("upscale").process(x, 30).astype(int) - x).max() <= 2


@pytest.mark.long
def test_a_scene_cut_leaves_nothing_of_the_scene_before():
    graph = hopline.load("upscale")
    before, after = (halved(scene(6, 128, 96, seed)) for seed in (1, 2))
    fresh = graph.process(after, 30)
    assert np.array_equal(graph.process(np.concatenate([before, after]), 30)[6:], fresh)
    # Within a scene, it does remember.
    assert not np.array_equal(graph.process(after[3:], 30), fresh[3:])


@pytest.mark.parametrize("speed", [0, 1])
@pytest.mark.long
def test_quality_does_not_drift_over_ten_thousand_frames(speed):
    clean, scores = scene(64 + 128, speed=speed), []  # one whole turn of the pan
    given = halved(clean)
    with hopline.load("upscale").open(30, size=(32, 24)) as stream:
        while len(scores) * len(clean) < 10000:
            scores.append(psnr(clean[16:], stream.push(given)[16:]))
    assert min(scores) > scores[0] - 0.1 > 27


@needs_data
@pytest.mark.long
def test_it_beats_lanczos_and_itself_without_the_past():
    ours, alone = (
        scoring.means(list(scoring.cases(hopline.load("upscale", past=past), DATA / "video/test")))
        for past in (True, False)
    )
    assert ours["output"]["psnr"] > max(ours["Lanczos"]["psnr"] + 1, alone["output"]["psnr"])
