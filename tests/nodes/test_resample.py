from fractions import Fraction

import numpy as np
import pytest
from scipy.signal import upfirdn

from hopline.sinc import polyphase_filters

from support.graphs import decibels, load, noise, streamed, tone
from support.streams import assert_close

PAIRS = [
    (44100, 16000),
    (16000, 44100),
    (48000, 16000),
    (8000, 48000),
    (39000, 16000),
    (16000, 16001),
]


@pytest.mark.parametrize(("rate", "new_rate"), PAIRS)
@pytest.mark.parametrize("length", [1, 5003])
def test_it_equals_its_filter_applied_to_the_whole_signal(rate, new_rate, length, tmp_path):
    ratio, x = Fraction(new_rate, rate), noise(2, length)
    (up, down), reach = ratio.as_integer_ratio(), int(np.ceil(30 / min(ratio, 1)))
    response = polyphase_filters(up, reach, 30, ratio)[:, ::-1].T.ravel()
    lead = -reach * up % down
    whole = upfirdn(np.pad(response, (lead, 0)), x, up, down)[:, (reach * up + lead) // down :]
    y = streamed(load(tmp_path, f"a: {{type: resample, rate: {new_rate}}}"), x, rate)
    assert_close(y, whole[:, : -(-length * up // down)])


@pytest.mark.parametrize(("rate", "new_rate"), PAIRS)
def test_a_tone_keeps_its_level_and_its_time(rate, new_rate, tmp_path):
    hertz = 0.42 * min(rate, new_rate)
    y = load(tmp_path, f"a: {{type: resample, rate: {new_rate}}}").process(tone(hertz, rate), rate)
    assert_close(y[500:-500], tone(hertz, new_rate)[500:-500], 1e-3)


@pytest.mark.parametrize("hertz", [8300, 12000, 20000])
def test_what_the_new_rate_cannot_hold_is_rejected(hertz, tmp_path):
    x = tone(hertz, 44100)
    y = load(tmp_path, "a: {type: resample, rate: 16000}").process(x, 44100)
    assert decibels(y[500:-500]) < decibels(x) - 78
