"""Each model that repairs or remakes speech, judged by scores that it was not trained for."""

import functools
import itertools

import numpy as np
import pytest

import hopline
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


@pytest.fixture(scope="module", params=GRAPHS)
def cases(request, noisy):
    damage = {
        "denoise": {"noisy": noisy},
        "denoise-fast": {"noisy": noisy},
        "dereverb": {"rooms": DATA / "rooms"},
    }
    return list(scoring.cases(hopline.load(request.param), SPEECH, **damage.get(request.param, {})))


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


def test_it_keeps_the_level_and_each_octave_band(cases):
    assert_keeps_level_and_tone(cases, 8000)


@pytest.mark.xfail(run=False, reason="not yet met: docs/flow.md has the figures. Try --runxfail")
def test_it_adds_no_word_errors(cases, heard_in):
    said = read_transcripts(SPEECH)
    before, after = (
        sum(word_errors(said[SPEECH / x.name], heard_in(x.samples[version]))[0] for x in cases)
        for version in ("input", "output")
    )
    print(f"word errors {before} before, {after} after")
    assert after <= before


def test_denoise_keeps_the_bands_of_full_band_speech():
    folders = DATA / "test48/voicebank/clean", DATA / "test48/voicebank/noisy"
    assert_keeps_level_and_tone(list(scoring.cases(hopline.load("denoise"), *folders)), 16000)
