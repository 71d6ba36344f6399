"""Taking an offset (DC) out of sound."""

import numpy as np
import pytest

from hopline.testing import check

from support.graphs import decibels, load, noise, streamed, tone
from support.streams import assert_close


@pytest.fixture(scope="module", params=[64, 256])
def remover(request, tmp_path_factory):
    return load(
        tmp_path_factory.mktemp("graph"), f"a: {{type: remove_offset, hop: {request.param}}}"
    )


def test_it_streams_as_it_runs_offline(remover):
    assert "within" in check(remover, rate=16000, channels=2)["offline"]


@pytest.mark.parametrize("length", [8192, 8193, 8000])
def test_each_channel_loses_its_own_offset_from_first_sample_to_last(length, remover):
    x = noise(2, length, level=1e-3)
    y = streamed(remover, x + np.float32([[0.4], [-0.02]]), 16000)
    assert abs(y - x).max() < 3e-4


def test_sound_without_an_offset_is_unchanged(remover):
    for x in (tone(80, 16000), tone(440, 16000), np.r_[np.zeros(1000, "f"), tone(120, 16000)]):
        assert np.array_equal(remover.process(x, 16000), x)


def test_an_offset_that_comes_and_goes_is_followed_within_50_ms(remover):
    x = noise(24000, level=1e-3)
    x[16100:] = 0
    y = remover.process(x + np.repeat(np.float32([0, 0.3, 0]), [8100, 8000, 7900]), 16000)
    assert decibels((y - x)[8900:16100]) < decibels(x[:16100]) - 20
    assert not y[16900:].any()


def test_a_resampler_can_keep_an_offset_level_at_both_ends(tmp_path):
    plain = load(tmp_path, "a: {type: resample, rate: 16000}")
    keeping = load(tmp_path, "a: {type: resample, rate: 16000, keep_offset: true}")
    x = noise(4410, level=1e-4)
    wanted = plain.process(x, 44100)
    assert np.array_equal(keeping.process(x, 44100), wanted)
    assert_close(streamed(keeping, x + 0.5, 44100, [0, 1, 30, 200]), wanted + 0.5)
