import itertools

import numpy as np
import pytest
from scipy.signal import butter, sosfilt

import hopline
from hopline.plan.offline import offline_graph
from hopline.tools.scoring.measures import si_sdr

from support.calls import SECONDS, echo_of, far_voice, near_voice
from support.commands import invoke
from support.graphs import decibels, noise
from support.programs import decode, encode
from support.streams import random_cuts

RATE = 16000
TIME = np.arange(SECONDS * RATE) / RATE
HISS = noise(len(TIME), level=1e-4)


@pytest.fixture(scope="module")
def canceller():
    return hopline.load("cancel-echo")


@pytest.fixture(scope="module")
def filter_alone():
    return hopline.load("cancel-echo", suppression=0)


def cancelled(graph, near, far, rate=RATE, cuts=()):
    given = {"near": near, "far": far}
    channels = {name: len(np.atleast_2d(x)) for name, x in given.items()}
    with graph.open(rate, channels) as stream:
        parts = [
            stream.push({name: x[..., a:b] for name, x in given.items()})
            for a, b in itertools.pairwise([0, *cuts, None])
        ]
        return np.concatenate([*parts, stream.flush()], -1).reshape(near.shape)


def removed(before, after, start, end=SECONDS, rate=RATE):
    """Decibels, between two times in seconds."""
    part = slice(int(start * rate), int(end * rate))
    return decibels(before[..., part]) - decibels(after[..., part])


@pytest.mark.parametrize(
    ("rate", "most_ms"), [(16000, 32), pytest.param(44100, 36, marks=pytest.mark.long), (48000, 36)]
)
def test_its_latency(rate, most_ms, canceller):
    assert canceller.plan(rate)["latency_ms"]["algorithmic"] <= most_ms


def test_the_stream_gives_the_offline_output_through_drift_and_a_jump(canceller):
    delay = 0.1 + 1e-4 * TIME + 0.03 * (TIME > 2)
    near = (echo_of(far_voice(), delay) + near_voice() * (TIME > 3) + HISS)[:64123]
    far = far_voice()[:64123]
    (offline,) = offline_graph(
        canceller.plan_at(RATE, 1, "native"), {"near": near[None], "far": far[None]}
    )
    heard = cancelled(canceller, near, far, cuts=random_cuts(len(near), 0)[1:-1])
    assert decibels(heard - offline[0]) < decibels(offline) - 60


def test_saved_state_goes_on_bit_for_bit(canceller):
    near, far = echo_of(far_voice(), 0.3 + 1e-4 * TIME) + 0.3 * near_voice(), far_voice()
    rest = {"near": near[40001:], "far": far[40001:]}
    with canceller.open(RATE) as first, canceller.open(RATE) as second:
        first.push({"near": near[:40001], "far": far[:40001]})
        second.load_state(first.save_state())
        assert np.array_equal(first.push(rest), second.push(rest))


@pytest.mark.parametrize("delay", [0, 0.013, 0.25, 0.5])
def test_it_finds_a_delay_of_up_to_half_a_second(delay, canceller, filter_alone):
    near = echo_of(far_voice(), delay) + HISS
    assert removed(near, cancelled(filter_alone, near, far_voice()), 5) > 22
    heard = cancelled(canceller, near, far_voice())
    assert removed(near, heard, 0, 2) > 20
    assert removed(near, heard, 2) > 40


def test_far_may_come_a_little_after_its_echo(canceller):
    near = echo_of(far_voice(), -0.003) + HISS
    assert removed(near, cancelled(canceller, near, far_voice()), 2) > 30


@pytest.mark.parametrize("ppm", [-500, 100, 500])
def test_the_filter_follows_a_drifting_clock(ppm, filter_alone):
    near = echo_of(far_voice(), 0.1 + ppm * 1e-6 * TIME) + HISS
    assert removed(near, cancelled(filter_alone, near, far_voice()), 5) > 20


@pytest.mark.parametrize(
    "after", [{"delay": 0.3}, {"delay": 0.02}, {"delay": 0.082}, {"room": 1}], ids=str
)
def test_it_recovers_when_the_echo_path_changes(after, canceller, filter_alone):
    near = np.where(TIME < 4, echo_of(far_voice()), echo_of(far_voice(), **after)) + HISS
    assert removed(near, cancelled(filter_alone, near, far_voice()), 7) > 18
    assert removed(near, cancelled(canceller, near, far_voice()), 5.5) > 35


def test_the_model_removes_what_a_distorting_loudspeaker_adds(canceller, filter_alone):
    near = echo_of(np.tanh(20 * far_voice()) / 20) + HISS
    assert removed(near, cancelled(filter_alone, near, far_voice()), 3) < 20
    assert removed(near, cancelled(canceller, near, far_voice()), 3) > 33


@pytest.mark.parametrize(("near_gain", "far_gain"), [(0.03, 3), (3, 0.03)])
def test_the_levels_make_no_difference(near_gain, far_gain, canceller):
    near = near_gain * (echo_of(far_voice()) + HISS)
    assert removed(near, cancelled(canceller, near, far_gain * far_voice()), 2) > 40


def test_the_near_voice_survives_double_talk(canceller):
    voice = near_voice() * (TIME > 3)
    heard = cancelled(canceller, echo_of(far_voice()) + voice + HISS, far_voice())
    assert si_sdr(voice[3 * RATE :], heard[3 * RATE :]) > 14
    assert abs(removed(voice, heard, 3)) < 1


def test_the_model_stands_aside_on_headphones(canceller):
    near, far = near_voice() + HISS, noise(len(TIME), seed=1) * (TIME % 1 > 0.3)
    assert si_sdr(near[3 * RATE :], cancelled(canceller, near, far)[3 * RATE :]) > 40


def test_the_near_voice_survives_an_echo_that_is_found_by_mistake(canceller):
    """The sharp pitch pulses of two synthetic voices correlate by chance."""
    heard = cancelled(canceller, near_voice() + HISS, far_voice())
    assert si_sdr(near_voice()[3 * RATE :], heard[3 * RATE :]) > 15


def test_it_notices_when_headphones_are_unplugged(canceller):
    near = echo_of(far_voice()) * (TIME > 5) + HISS
    assert removed(near, cancelled(canceller, near, far_voice()), 6) > 35


@pytest.mark.parametrize("rate", [pytest.param(8000, marks=pytest.mark.long), 16000, 48000])
def test_nothing_changes_while_far_is_silent(rate, canceller):
    near = near_voice(rate)[: 2 * rate] + noise(2 * rate, level=0.003)
    heard = cancelled(canceller, near, np.zeros_like(near), rate)
    assert decibels(heard - near) < decibels(near) - 40


@pytest.mark.long
def test_it_still_cancels_after_a_long_pause(canceller):
    far = np.concatenate([far_voice(), np.zeros(60 * RATE, "f"), far_voice()])
    voice = np.pad(np.tile(near_voice(), 6), SECONDS * RATE)
    near = echo_of(far) + voice + np.tile(HISS, 8)
    assert removed(near, cancelled(canceller, near, far), 70, 80) > 40


@pytest.mark.long
def test_two_loudspeakers_that_play_different_things_are_both_cancelled(filter_alone):
    far = np.stack([far_voice(), near_voice()])
    near = echo_of(far[0], 0.08) + echo_of(far[1], 0.081, room=1) + HISS
    assert removed(near, cancelled(filter_alone, near, far), 6) > 18


@pytest.mark.long
def test_each_microphone_has_its_own_echo_path(filter_alone):
    near = np.stack([echo_of(far_voice(), 0.05), echo_of(far_voice(), 0.2, room=1)]) + HISS
    heard = cancelled(filter_alone, near, far_voice())
    assert min(removed(near[0], heard[0], 5), removed(near[1], heard[1], 5)) > 22


def with_top_band(voice, rate):
    """The voices stop at 8 kHz. This mirrors their upper part to above it."""
    hissing = sosfilt(butter(8, 4000, "high", fs=rate, output="sos"), voice)
    return (voice + hissing * np.cos(2 * np.pi * 16000 / rate * np.arange(len(voice)))).astype("f")


def test_at_48_khz_the_top_band_keeps_the_voice_and_loses_the_echo(canceller):
    rate = 48000
    far, voice = (with_top_band(x(rate), rate) for x in (far_voice, near_voice))
    far[5 * rate :], voice[: 6 * rate] = 0, 0
    near = echo_of(far, rate=rate) + voice + noise(len(far), level=1e-5)
    top = butter(12, 9000, "high", fs=rate, output="sos")
    before, after = (sosfilt(top, x) for x in (near, cancelled(canceller, near, far, rate)))
    assert removed(before, after, 2, 5, rate) > 30
    assert abs(removed(before, after, 6, rate=rate)) < 1


@pytest.mark.long
def test_files_may_differ_in_rate_channels_and_length(tmp_path):
    near = echo_of(far_voice(48000), rate=48000)[: 5 * 48000]
    encode(tmp_path / "microphone.wav", near, 48000)
    encode(tmp_path / "loudspeaker.wav", [far_voice(44100)[:215000]] * 2, 44100)
    inputs = ("-i", f"near={tmp_path}/microphone.wav", "-i", f"far={tmp_path}/loudspeaker.wav")
    invoke("run", "cancel-echo", *inputs, "-o", tmp_path / "clean.wav")
    heard = decode(tmp_path / "clean.wav")[0]
    assert heard.shape == near.shape
    assert removed(near, heard, 2, 4.8, 48000) > 40


def test_too_many_loudspeakers_are_refused(canceller):
    with pytest.raises(hopline.HoplineError, match="at most 8 channels"):
        canceller.plan(RATE, {"near": 1, "far": 9})
