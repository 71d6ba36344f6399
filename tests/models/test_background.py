"""How `blur` looks, on its offline module. tests/graphs/test_blur.py holds the stream to that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hopline.models.background.compositor import Frames, composite
from hopline.tools.scoring.masks import change_where_still, flicker, lag

from support.rooms import detail, disc, in_front, wall

SIZE = (192, 108)


def hidden(frames, masks, strength=1.0, **options):
    """RGB levels and opacities, from RGB bytes and masks of (frames, height, width)."""
    x = torch.tensor(np.asarray(frames)).permute(0, 3, 1, 2) / 255
    masks = torch.tensor(np.asarray(masks), dtype=torch.float32)[:, None]
    strengths = torch.full((len(x),), strength)
    made, opacity = composite(Frames(x[:, :1], x[:, 1:]), masks, strengths, True, **options)
    return 255 * torch.cat(made, 1).permute(0, 2, 3, 1).numpy(), opacity[:, 0].numpy()


def rough(masks, size=(64, 36)):
    """As small as a segmenter's."""
    return F.adaptive_avg_pool2d(torch.tensor(np.asarray(masks)), size[::-1]).numpy()


@pytest.mark.parametrize("size", [(1001, 563), (270, 480), (200, 200), (65, 49)])
def test_the_person_stays_sharp_and_the_room_does_not(size):
    person = disc(*size)
    frame = in_front(person, wall(*size))
    (made,), (opacity,) = hidden([frame], rough([person], (256, 144)))
    inside, outside = disc(*size, radius=0.2) == 1, disc(*size, radius=0.36) == 0
    assert abs(made - frame)[inside].max() < 0.5
    assert not opacity[outside].any()
    assert detail(made)[outside].mean() < 0.1 * detail(frame)[outside].mean()


@pytest.mark.parametrize("size", [(1280, 720), (270, 480), (160, 120)])
def test_by_default_letters_a_tenth_of_the_frame_high_cannot_be_told_apart(size):
    walls = np.stack([wall(*size, "69 "), wall(*size, "96 ")]).astype(np.float32)
    made, _ = hidden(walls, np.zeros((2, 4, 4)))
    assert np.diff(made, axis=0).std() < 2 < 20 < np.diff(walls, axis=0).std()


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 1), (700, 2)])
def test_tiny_frames_keep_their_size_and_colour(size):
    frames = np.full((2, *size[::-1], 3), (10, 120, 240), np.uint8)
    made, _ = hidden(frames, [np.zeros((9, 16)), np.ones((9, 16))])
    assert made.shape == frames.shape and abs(made - frames).max() < 0.5


@pytest.mark.parametrize("strength", [0.1, 1.0, 2.0])
def test_the_persons_colour_makes_no_halo(strength):
    person, room = disc(640, 360), np.array([60, 140, 200])
    (made,), _ = hidden([in_front(person, room)], rough([person], (256, 144)), strength)
    assert abs(made - room)[person == 0].max() < 1


def test_edges_follow_the_picture_where_the_mask_is_coarse_and_off():
    person = disc(1024, 256)
    mask = rough([disc(1024, 256, across=0.502)], (204, 51))
    frames = [in_front(person, np.array([200, 210, 220]))]
    ours, plain = (abs(hidden(frames, mask, refine=x)[1] - person).mean() for x in (True, False))
    assert ours < 0.4 * plain


def test_a_fine_matte_can_be_used_as_it_is():
    matte = np.random.default_rng(0).random((1, *SIZE[::-1]), np.float32)
    black = Frames(torch.zeros(1, 1, 1), torch.zeros(2, 1, 1))
    made, _ = hidden([wall(*SIZE)], matte, scenery=black, refine=False)
    assert abs(made - matte[..., None] * wall(*SIZE)).max() < 0.01


@pytest.mark.parametrize("light", [1.0, 0.25], ids=["bright", "dim"])
@pytest.mark.parametrize("speed", [0, 0.004, 0.04])
def test_it_flickers_half_as_much_and_lags_by_under_a_frame(speed, light):
    rng, places = np.random.default_rng(0), 0.2 + speed * np.arange(16)
    people = np.stack([disc(*SIZE, x) for x in places])
    frames = light * in_front(people, wall(*SIZE)) + rng.normal(0, 2, (*people.shape, 3))
    wavering = [disc(*SIZE, x + rng.normal(0, 0.004), rng.normal(0.3, 0.008)) for x in places]
    masks = rough(wavering, (96, 54)) * rng.uniform(0.85, 1, (16, 54, 96))
    frames = frames.clip(0, 255).astype(np.uint8)
    ours, plain = (hidden(frames, masks, refine=x)[1] for x in (True, False))
    assert flicker(ours) < 0.5 * flicker(plain)
    centres = (ours.sum(1) @ (np.arange(SIZE[0]) + 0.5)) / ours.sum((1, 2)) / SIZE[0]
    assert abs((places - centres)[4:].mean()) < (speed or 0.003)


def test_the_cameras_noise_does_not_make_the_edge_sparkle():
    person = disc(*SIZE)
    frames = in_front(person, np.array([170, 170, 170])) + np.random.default_rng(0).normal(
        0, 5, (8, *person.shape, 1)
    )
    _, opacity = hidden(frames.clip(0, 255).astype(np.uint8), rough([person] * 8))
    assert 0 < abs(np.diff(opacity, axis=0))[:, (person > 0) & (person < 1)].mean() < 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 0, 0.5, -3])
def test_a_bad_mask_hides_everything_at_once_and_the_person_soon_returns(bad):
    person = disc(*SIZE)
    masks = rough([person] * 7)
    masks[3] = bad
    made, opacity = hidden([in_front(person, wall(*SIZE))] * 7, masks)
    assert np.isfinite(made).all() and opacity[3].max() < 0.08
    assert opacity[[2, 6]][:, disc(*SIZE, radius=0.22) == 1].min() > 0.8


def test_nothing_of_the_mask_outlives_a_cut():
    people = [disc(*SIZE, 0.48)] * 3 + [disc(*SIZE, 0.5)]
    frames = [in_front(x, wall(*SIZE)) for x in people[:3]] + [wall(*SIZE)[::-1] // 2]
    _, opacity = hidden(frames, rough(people))
    assert abs(opacity[3] - hidden(frames[3:], rough(people[3:]))[1][0]).max() < 1e-4


def test_the_room_does_not_show_where_the_mask_has_left_a_still_picture():
    _, opacity = hidden([wall(*SIZE)] * 4, rough([disc(*SIZE, 0.25)] * 3 + [disc(*SIZE, 0.75)]))
    assert opacity[2, :, :90].max() == 1 and opacity[3, :, :90].max() == 0


def test_a_patch_of_room_that_is_taken_for_a_person_for_a_moment_stays_hidden():
    masks = np.zeros((6, 36, 64))
    masks[2:4, 10:25, 10:25] = 1
    assert hidden([wall(*SIZE)] * 6, masks)[1].max() == 0


def test_the_scores_tell_flicker_and_lag_from_motion():
    moving = np.stack([disc(*SIZE, 0.3 + 0.01 * x) for x in range(24)])
    assert flicker(moving) < 0.01 and abs(lag(moving, moving)) < 0.05
    for late in (1, 3):
        assert lag(moving[:-late], moving[late:]) == pytest.approx(late, abs=0.05)
    trailing = sum(moving[4 - x : 24 - x] for x in range(5)) / 5
    assert lag(trailing, moving[4:]) == pytest.approx(2, abs=0.1)
    blinking = np.zeros((10, 4, 4))
    blinking[::2, 0] = 1
    assert flicker(blinking) == change_where_still(blinking, 0 * blinking) == 250
    assert change_where_still(blinking, blinking) == 0
