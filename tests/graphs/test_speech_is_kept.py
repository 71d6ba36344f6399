"""Each model that repairs or remakes speech, judged also by scores that it was not trained for."""

import functools
import itertools

import numpy as np
import pytest

import hopline
from hopline.models.header import read_header, shipped_models
from hopline.tools import scoring
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.measures import OCTAVE_CENTRES_HZ
from hopline.tools.scoring.transcripts import Transcriber, read_transcripts, word_errors

from support.programs import DATA, encode, needs_data

pytestmark = [needs_data, pytest.mark.long, pytest.mark.timeout(900)]
SPEECH = DATA / "speech/test"
GRAPHS = ["denoise", "denoise-fast", "dereverb", "postfilter", "widen", "rephase", "vocode", "codec"]  # fmt: skip


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """The speech, 5 dB above the noises of the VoiceBank pairs, which nothing was trained on."""
    folder = tmp_path_factory.mktemp("noisy")
    noises = (
        read_mono(path, 16000) - read_mono(DATA / "voicebank/clean" / path.name, 16000)
        for path in sorted((DATA / "voicebank/noisy").iterdir())[::2]
    )
    for path, noise in zip(sorted(SPEECH.glob("*.flac")), itertools.cycle(noises)):
        speech = read_mono(path, 16000)
        noise = np.resize(noise, len(speech))
        mixed = speech + noise * (speech.std() / noise.std() * 10 ** (-5 / 20))
        encode(folder / f"{path.stem}.wav", mixed, 16000, "-c:a", "pcm_f32le")
    return folder


@pytest.fixture(scope="module")
def cases_of(noisy, some_speech):
    """Each graph is scored once. Those that make phase are slow, and get a part of the speech."""
    damage = {
        "denoise": {"noisy": noisy},
        "denoise-fast": {"noisy": noisy},
        "dereverb": {"rooms": DATA / "rooms"},
    }

    @functools.cache
    def cases(name):
        speech = some_speech if name in ("rephase", "vocode") else SPEECH
        return list(scoring.cases(hopline.load(name), speech, **damage.get(name, {})))

    return cases


@pytest.fixture(scope="module")
def heard_in():
    """Several graphs have the same input, which is transcribed once."""
    transcribe = Transcriber(language="en")
    cached = functools.cache(lambda samples: transcribe(np.frombuffer(samples, "f"), 16000))
    return lambda signal: cached(signal.tobytes())


def assert_keeps_level_and_tone(cases, highest_hz):
    scores = scoring.means(cases)["output"]
    bands = {hz: scores[f"octave_{hz}"] for hz in OCTAVE_CENTRES_HZ if hz <= highest_hz}
    print(f"level {scores['level']:+.1f}", *(f"{hz}: {db:+.1f}" for hz, db in bands.items()))
    assert abs(scores["level"]) <= 1.5
    assert max(map(abs, bands.values())) <= 3, bands


@pytest.mark.parametrize("name", GRAPHS)
def test_it_keeps_the_level_and_each_octave_band(name, cases_of):
    assert_keeps_level_and_tone(cases_of(name), 8000)


@pytest.mark.xfail(run=False, reason="not yet met: docs/flow.md has the figures. Try --runxfail")
@pytest.mark.parametrize("name", GRAPHS)
def test_it_adds_no_word_errors(name, cases_of, heard_in):
    said, cases = read_transcripts(SPEECH), cases_of(name)
    before, after = (
        sum(word_errors(said[SPEECH / x.name], heard_in(x.samples[version]))[0] for x in cases)
        for version in ("input", "output")
    )
    print(f"word errors {before} before, {after} after")
    assert after <= before


def test_denoise_keeps_the_bands_of_full_band_speech():
    folders = DATA / "test48/voicebank/clean", DATA / "test48/voicebank/noisy"
    assert_keeps_level_and_tone(list(scoring.cases(hopline.load("denoise"), *folders)), 16000)


def gain(cases, score):
    found = scoring.means(cases)
    return found["output"][score] - found["input"][score]


def test_dereverb_in_rooms_not_trained_on(cases_of):
    cases = cases_of("dereverb")
    assert gain(cases, "pesq") >= 0.2 and gain(cases, "estoi") >= 0.1


def test_postfilter_over_opus(cases_of):
    cases = cases_of("postfilter")
    assert abs(scoring.means(cases)["input"]["pesq"] - 2.12) < 0.05
    assert gain(cases, "pesq") >= 0.27 and gain(cases, "estoi") >= 0.015


@pytest.mark.xfail(strict=True, reason="missed by models that keep level and tone: see their cards")
@pytest.mark.parametrize(("name", "target"), [("dereverb", 0.25), ("postfilter", 0.3)])
def test_the_target_for_the_gain_in_pesq(name, target, cases_of):
    assert gain(cases_of(name), "pesq") >= target


def test_widen_against_spectral_folding(cases_of):
    found = scoring.means(cases_of("widen"))
    assert found["output"]["upper_lsd"] <= 0.8 * found["spectral folding"]["upper_lsd"]


@pytest.mark.parametrize(("name", "least"), [("rephase", 3.4), ("vocode", 2.7)])
def test_made_phase_against_griffin_lim(name, least, cases_of):
    found = scoring.means(cases_of(name))
    assert found["output"]["pesq"] >= max(least, found["causal Griffin-Lim"]["pesq"])
    assert read_header(shipped_models()[name])[1]["solver"] == "learned"
