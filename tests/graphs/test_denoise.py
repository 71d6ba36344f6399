import numpy as np
import pytest

import hopline
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono, resampled
from hopline.tools.scoring.measures import si_sdr
from hopline.tools.scoring.speech import pairs

from support.graphs import decibels, load, noise, streamed, tone
from support.programs import DATA, needs_data
from support.streams import assert_close

PAUSE = slice(0.1, 0.35)  # seconds of the demo clip, before the voice starts


@pytest.fixture(scope="module")
def denoise():
    return hopline.load("denoise")


def during(seconds, x, rate):
    return x[..., int(seconds.start * rate) : int(seconds.stop * rate)]


@pytest.mark.parametrize(("rate", "most_ms"), [(16000, 32), (44100, 36), (48000, 32)])
def test_its_latency_and_its_exactness(rate, most_ms, denoise):
    assert denoise.plan(rate)["latency_ms"]["algorithmic"] <= most_ms
    assert "within" in check(denoise, rate=rate)["offline"]


@pytest.mark.long
def test_the_default_leaves_the_flow_out_and_takes_under_four_million_multiply_adds(denoise):
    def work(graph):
        return sum(node["multiply_adds"] for node in graph.plan(16000)["nodes"])

    assert work(denoise) < work(hopline.load("denoise", steps=1))
    assert work(denoise) <= 4_000_000


@pytest.mark.parametrize(
    ("model", "rate", "model_rate", "bins"),
    [
        ("denoise", 44100, 48000, 769),
        pytest.param("denoise", 96000, 48000, 769, marks=pytest.mark.long),
        ("denoise", 8000, 16000, 257),
        ("denoise-16k", 48000, 16000, 257),
    ],
)
def test_rate_and_frames_come_from_the_model(model, rate, model_rate, bins):
    nodes = {x["name"]: x for x in hopline.load("denoise", model=model).plan(rate)["nodes"]}
    assert nodes["centred"]["rate"] == model_rate and list(nodes["flow"]["shape"]) == [1, bins]


@pytest.mark.long
def test_a_graph_written_for_16_khz_takes_the_default_model(tmp_path, denoise):
    nodes = "a: {type: stft, window: 512, hop: 256}\nb: {type: flow}\nc: {type: istft}"
    x = read_mono(CLIP, 16000)
    assert si_sdr(denoise.process(x, 16000), load(tmp_path, nodes).process(x, 16000)) > 40


@pytest.mark.parametrize(
    "rate",
    [8000, 16000, 48000, *(pytest.param(x, marks=pytest.mark.long) for x in (22050, 192000))],
)
def test_it_takes_the_noise_and_leaves_the_speech_in_place(rate, denoise):
    x = read_mono(CLIP, rate)
    y = streamed(denoise, x, rate)
    assert y.shape == x.shape
    assert decibels(during(PAUSE, y, rate)) < decibels(during(PAUSE, x, rate)) - 20
    assert decibels(y) > decibels(x) - 2.5
    assert np.argmax([np.roll(y, shift) @ x for shift in range(-5, 6)]) == 5


@pytest.mark.parametrize("level", [-45, -10])
def test_the_level_makes_no_difference(level, denoise):
    x = read_mono(CLIP, 16000)
    gain = 10 ** ((level - decibels(x)) / 20)
    wanted = denoise.process(x, 16000)
    assert decibels(denoise.process(gain * x, 16000) / gain - wanted) < decibels(wanted) - 30


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("offset", [0.001, -0.3])
def test_an_offset_makes_no_difference(offset, rate, denoise):
    x = 0.05 * read_mono(CLIP, rate)
    wanted = denoise.process(x, rate)
    assert decibels(streamed(denoise, x + offset, rate) - wanted) < decibels(wanted) - 25


@pytest.mark.long
def test_it_works_as_well_after_ten_minutes_of_silence(denoise):
    x, quiet = read_mono(CLIP, 16000), 600 * 16000
    y = denoise.process(np.pad(x, (quiet, 0)), 16000)
    assert not y[: quiet - 512].any()
    assert decibels(during(PAUSE, y[quiet:], 16000)) < decibels(during(PAUSE, x, 16000)) - 15
    assert si_sdr(denoise.process(x, 16000), y[quiet:]) > 18


def test_hiss_above_8_khz_goes_even_while_someone_speaks(denoise):
    """A model that stops at 8 kHz can only scale the band above, so its sibilants keep their hiss."""
    speech = denoise.process(read_mono(CLIP, 48000), 48000)
    x = speech + noise(len(speech), level=0.1 * speech.std())

    def hiss_left(graph):
        return decibels(abs(np.fft.rfft(graph.process(x, 48000))[len(x) // 4 :]))

    assert hiss_left(denoise) < hiss_left(hopline.load("denoise", model="denoise-16k")) - 3


def test_a_16_khz_model_keeps_the_band_above_it_under_speech():
    denoise = hopline.load("denoise", model="denoise-16k")
    speech = denoise.process(read_mono(CLIP, 48000), 48000)
    x = speech + tone(12000, 48000, len(speech) / 48000 + 1, 0.01)[: len(speech)]
    before, after = (
        abs(z @ np.exp(-0.5j * np.pi * np.arange(len(x)))) for z in (x, denoise.process(x, 48000))
    )
    assert after > 0.5 * before


def test_the_stereo_image_holds(denoise):
    x = read_mono(CLIP, 44100)
    left, right = denoise.process(np.stack([x, -0.3 * x]), 44100)
    assert_close(right, -0.3 * left)
    assert decibels(left) > decibels(x) - 2.5


def test_strength_limits_attenuation_and_zero_changes_nothing():
    x = noise(44100)
    assert_close(hopline.load("denoise", strength=0).process(x + 0.5, 44100), x + 0.5)
    assert_close(hopline.load("denoise", strength=0).process(x, 44100), x)
    assert_close(hopline.load("denoise", bypass=True).process(x, 44100), x)
    limited = hopline.load("denoise", strength=0.9).process(x, 44100)
    assert -20.1 < decibels(limited) - decibels(x) < -15


def mean_scores(graph, clean, noisy=None):
    return scoring.means(list(scoring.cases(graph, clean, noisy)))["output"]


@needs_data
@pytest.mark.long
def test_quality_on_voicebank(denoise):
    scores = mean_scores(denoise, DATA / "voicebank/clean", DATA / "voicebank/noisy")
    assert scores["pesq"] >= 2.22 and scores["stoi"] >= 0.885 and scores["si_sdr"] >= 13


@needs_data
@pytest.mark.long
def test_clean_speech_stays_clean(denoise):
    assert mean_scores(denoise, DATA / "speech/test")["pesq"] >= 4.3


@needs_data
@pytest.mark.long
def test_telephone_speech_gets_cleaner(denoise):
    gains = []
    for paths in pairs(DATA / "voicebank/clean", DATA / "voicebank/noisy")[::5]:
        clean, noisy = (resampled(read_mono(path, 16000), 16000, 8000) for path in paths)
        gains.append(si_sdr(clean, denoise.process(noisy, 8000)) - si_sdr(clean, noisy))
    assert np.mean(gains) > 5
