"""Compiling this model takes seconds at any size. So a few tests show that it streams as it runs
offline, and most of the others look at what it does offline.
"""

import functools

import numpy as np
import pytest
import torch

import hopline
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.graph.spec import Spec
from hopline.models import storage
from hopline.models.header import shipped_models
from hopline.models.video import motion
from hopline.models.video.denoiser.blocks import block_flow, moved
from hopline.models.video.denoiser.scales import pyramid
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.scoring import video
from hopline.tools.scoring.pictures import in_time, psnr, ssim
from hopline.tools.scoring.video import CAMERAS, recorded
from hopline.tools.train.camera import Camera

from support.programs import DATA, needs_data, require
from support.video import grainy, scene
from support.video import psnr as rgb_psnr

NAME = "video-denoise"


@functools.cache
def model():
    return storage.load(shipped_models()[NAME])


@torch.no_grad()
def cleaned(clip):
    return (
        (model()(torch.from_numpy(clip)[None] / 255)[0] * 255).round().clamp(0, 255).byte().numpy()
    )


def room(count, width=128, height=96, seed=0, speed=0):
    """YCbCr of (n, 3, height, width), in 4:2:0."""
    clip = scene(count, width, height, seed, speed).transpose(0, 3, 1, 2).copy()
    clip[:, 1:] = 96 + clip[:, 1:] // 4
    return recorded(clip, Camera(0))


def test_it_streams_as_it_runs_offline_at_an_odd_size():
    assert "within" in check(hopline.load(NAME), rate=30, size=(37, 21))["offline"]


@pytest.mark.long
def test_planes_stream_as_whole_frames_run_offline():
    def as_planes(clip):
        return np.concatenate([clip[:, 0], clip[:, 1:, ::2, ::2].reshape(len(clip), -1, 44)], 1)

    noisy = recorded(room(6, 44, 26, speed=1), Camera(10))
    plan = hopline.load(NAME).plan_for(
        {"input": Spec.video(30, 44, 26, "bt709").as_planes()}, "auto"
    )
    with Feed(Engine(plan)) as feed:
        found = feed.push({"input": np.moveaxis(as_planes(noisy), 0, -1)[None]})["output"]
    assert abs(np.moveaxis(found[0], -1, 0).astype(int) - as_planes(cleaned(noisy))).max() <= 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("camera", "margin"), [("psnr", 2), ("psnr_sensor", 1.25), ("psnr_compressed", 0)]
)
def test_it_beats_hqdn3d_at_its_best_on_a_pan(camera, margin):
    """This picture has detail all over, which is much like clumped noise."""
    require("ffmpeg")
    noisy = recorded(clean := room(12, speed=1), CAMERAS[camera])
    ours, theirs = cleaned(noisy), video.best_hqdn3d(clean, noisy)
    assert psnr(clean, ours) > psnr(clean, theirs) + margin
    assert ssim(clean, ours) > ssim(clean, theirs)


@pytest.mark.parametrize("contrast", [12, 60])
def test_a_moving_hand_leaves_no_trail(contrast):
    """The faint one is about as strong as the noise. It rests first, so that it is well learned."""
    clean, lefts = room(20), [8] * 12 + list(range(20, 116, 12))
    for frame, left in zip(clean, lefts, strict=True):
        frame[0, 24:72, left : left + 24] -= np.minimum(frame[0, 24:72, left : left + 24], contrast)
    errors = cleaned(recorded(clean, Camera(10)))[:, 0].astype(float) - clean[:, 0]
    uncovered = [errors[n, 24:72, lefts[n - 1] : lefts[n]].mean() for n in range(12, 20)]
    assert max(np.abs(uncovered)) < 2  # a fifth of the noise's level


@pytest.mark.parametrize(("camera", "flicker_left"), [("psnr", 0.15), ("psnr_sensor", 0.3)])
def test_a_still_picture_gets_cleaner_and_steadier(camera, flicker_left):
    """On so fine a texture it underrates clumped noise, and so averages less."""
    noisy = recorded(clean := room(30), CAMERAS[camera])
    found = cleaned(noisy)
    assert psnr(clean[20:], found[20:]) > psnr(clean[:1], found[:1]) + 5
    assert (
        in_time(clean[20:], found[20:])["luma_flicker"]
        < flicker_left * in_time(clean, noisy)["luma_flicker"]
    )


@pytest.mark.long
def test_a_cut_leaves_nothing_of_the_scene_before():
    graph = hopline.load(NAME)
    before, after = (grainy(scene(6, 128, 96, seed)) for seed in (1, 2))
    fresh = graph.process(after, 30)
    assert np.array_equal(graph.process(np.concatenate([before, after]), 30)[6:], fresh)
    # Within a scene, it does remember.
    assert not np.array_equal(graph.process(after[3:], 30), fresh[3:])


def test_offline_too_it_forgets_at_a_cut():
    before, after = (recorded(room(5, seed=seed), Camera(15)) for seed in (1, 2))
    assert np.array_equal(cleaned(np.concatenate([before, after]))[5:], cleaned(after))


@pytest.mark.long
def test_clean_rgb_is_spared():
    clean = scene(8, 128, 96)
    assert rgb_psnr(clean, hopline.load(NAME).process(clean, 30)) > 35


def test_clean_video_stays_clean_down_to_its_finest_colour():
    """In a first frame there is no telling a fine texture from noise."""
    clean = room(6, speed=1)
    clean[:, 2, 40:56, ::7] = 200
    errors = np.square(cleaned(clean).astype(float) - clean).mean((2, 3))
    assert errors[1:, 0].max() < 0.1 and errors[1:].max() < 2 and errors[0, 0] < 15


def test_black_bars_do_not_hide_the_noise():
    noisy = recorded(clean := room(6), Camera(12))
    barred = np.pad(noisy, [(0, 0), (0, 0), (32, 32), (0, 0)], constant_values=128)
    barred[:, 0, :32] = barred[:, 0, -32:] = 16
    assert psnr(clean, cleaned(barred)[:, :, 32:-32]) > psnr(clean, cleaned(noisy)) - 0.5


@pytest.mark.parametrize("level", [0, 90, 255])
def test_a_single_pixel_keeps_its_colour(level):
    assert abs(cleaned(np.full((3, 3, 1, 1), level, np.uint8)).astype(int) - level).max() == 0


@pytest.mark.long
def test_a_single_pixel_of_rgb_streams():
    x = np.full((3, 1, 1, 3), (200, 90, 30), np.uint8)
    assert abs(hopline.load(NAME).process(x, 30).astype(int) - x).max() <= 2


def test_blocks_move_as_a_dense_warp_moves_them_also_past_the_edges():
    generator = torch.Generator().manual_seed(0)
    planes = torch.rand(2, 2, 24, 32, generator=generator)
    flow = 2 * torch.randn(2, 2, 3, 4, generator=generator)
    wanted = motion.warp(planes, motion.enlarged(flow * 8, 8))
    torch.testing.assert_close(moved(planes, flow), wanted, atol=1e-4, rtol=0)


def test_the_flow_of_a_pan_is_found():
    before, now = (pyramid(x[None] / 255, 5)[2:] for x in torch.from_numpy(room(2, speed=5)[:, :1]))
    flow = 16 * block_flow(now, before, torch.zeros(1, 1, 6, 8))
    assert flow.flatten(2).median(2).values[0].tolist() == pytest.approx([5, 0], abs=0.5)


@pytest.mark.long
@pytest.mark.parametrize("speed", [0, 1])
def test_quality_does_not_drift_over_ten_thousand_frames(speed):
    clean, scores = scene(37 + 128, 37, 21, speed=speed), []  # one whole turn of the pan
    noisy = grainy(clean)
    with hopline.load(NAME).open(30, size=(37, 21)) as stream:
        while len(scores) * len(clean) < 10000:
            scores.append(rgb_psnr(clean[16:], stream.push(noisy)[16:]))
    assert min(scores) > scores[0] - 0.08 > rgb_psnr(clean, noisy) + 6


@needs_data
@pytest.mark.long
def test_it_beats_hqdn3d_at_its_best_on_clips_that_it_never_trained_on():
    require("ffmpeg")
    cameras = {name: CAMERAS[name] for name in ("psnr", "psnr_sensor")}
    cases = video.cases(hopline.load(NAME), DATA / "video/test", "auto", cameras)
    means = scoring.means(list(cases))
    ours, theirs = means["output"], means["hqdn3d"]
    for score in ("psnr", "psnr_sensor", "psnr_behind", "psnr_cut"):
        assert ours[score] > theirs[score] + 1.5, score
    assert ours["ssim"] > theirs["ssim"]
    # hqdn3d flickers a little less, and pays for that behind motion.
    assert ours["luma_flicker"] < means["input"]["luma_flicker"] / 4
