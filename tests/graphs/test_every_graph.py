"""Each shipped graph does what its description says, on sound and pictures that are made here.

There is one test for each graph, named after it, and `make test` runs them all in a bare clone.
The files beside this one go deeper, and score the models on recordings.
"""

import numpy as np
import pytest
from pystoi import stoi
from scipy.signal import resample_poly

import hopline
from hopline.graph import reader
from hopline.media.opus import through_opus
from hopline.tools.scoring.binaural import level_difference, time_difference
from hopline.tools.scoring.measures import octave_changes, si_sdr
from hopline.tools.train.rooms import in_room, simulated_room

from support import rooms, version1
from support.calls import echo_of, far_voice, near_voice
from support.graphs import decibels, noise, streamed
from support.programs import encode, ffmpeg, meter, require
from support.segmenter import made_up_segmenter
from support.sofa import write_sofa
from support.speech import TINY, placed, tiny_whisper
from support.video import frames, grainy, psnr, run, scene
from support.voices import write_voice

RATE = 16000
FIRST_WORDS = "the ferry leaves the harbo"  # which Whisper may spell either way


def test_no_shipped_graph_is_missing_or_skipped():
    for name in reader.shipped():
        test = globals().get(f"test_{name.replace('-', '_')}")
        assert test, f"the graph {name} needs a test in this file"
        assert not hasattr(test, "pytestmark"), f"a mark could keep {name} out of `make test`"


@pytest.fixture(scope="module")
def speech():
    """Four seconds of a synthetic voice, which no model was trained on."""
    return far_voice()[: 4 * RATE]


@pytest.fixture(scope="module")
def noisy(speech):
    """Under hiss that is 5 dB weaker."""
    return speech + noise(len(speech), level=float(speech.std()) * 10 ** (-5 / 20))


def through(name, x, rate=RATE, **settings):
    """As a stream, since `process` would compile the graph for a second hop."""
    return streamed(hopline.load(name, **settings), x, rate)


def intelligibility(clean, heard):
    """Extended STOI, from 0 to 1. It ignores the phase, which some graphs make anew."""
    return stoi(clean, heard, RATE, extended=True)


def assert_is_cleaned(heard, noisy, speech):
    assert si_sdr(speech, heard) > si_sdr(speech, noisy) + 6
    assert intelligibility(speech, heard) > intelligibility(speech, noisy) + 0.05
    assert abs(decibels(heard) - decibels(speech)) < 1.5


def assert_is_remade(heard, speech, least):
    assert intelligibility(speech, heard) > least
    assert abs(decibels(heard) - decibels(speech)) < 3


def test_copy(speech):
    assert np.array_equal(through("copy", speech), speech)


def test_denoise(speech, noisy):
    assert_is_cleaned(through("denoise", noisy), noisy, speech)


def test_denoise_fast(speech, noisy):
    assert_is_cleaned(through("denoise-fast", noisy), noisy, speech)


def test_dereverb(speech):
    room = simulated_room(np.random.default_rng(0), RATE, (0.6, 0.6), (0, 0))
    wet = in_room(speech, room).astype("f")
    assert intelligibility(speech, through("dereverb", wet)) > intelligibility(speech, wet) + 0.05


def test_postfilter(speech):
    coded = through_opus(speech, RATE, 6000)
    before, after = (octave_changes(speech, x, RATE) for x in (coded, through("postfilter", coded)))
    assert np.mean(np.abs([*after.values()])) < 0.5 * np.mean(np.abs([*before.values()]))


def test_widen(speech):
    narrow = resample_poly(resample_poly(speech, 1, 2, window=("kaiser", 12)), 2, 1).astype("f")
    before, after = (octave_changes(speech, x, RATE) for x in (narrow, through("widen", narrow)))
    assert before[8000] < -30 and abs(after[8000]) < 10 and abs(after[1000]) < 0.1


def test_cancel_echo():
    echo = echo_of(far_voice())
    heard = hopline.load("cancel-echo").process({"near": echo, "far": far_voice()}, RATE)
    assert decibels(heard[2 * RATE :]) < decibels(echo[2 * RATE :]) - 40


def test_podcast(tmp_path):
    def loudness_and_peak(x):
        return meter(encode(tmp_path / "part.wav", x, RATE, "-c:a", "pcm_f32le"))

    quieter = near_voice() * 10 ** (-14 / 20)
    talk = np.concatenate([far_voice(), quieter])
    source = encode(tmp_path / "talk.wav", talk, RATE, "-c:a", "pcm_f32le")
    (heard,) = np.load(run("podcast", source, tmp_path / "finished.npy"))
    loudness, peak = loudness_and_peak(heard)
    assert loudness == pytest.approx(-16, abs=0.5) and peak < -1
    first, second = (loudness_and_peak(turn)[0] for turn in np.split(heard, 2))
    assert abs(first - second) <= 3


def test_vocode(speech):
    assert_is_remade(through("vocode", speech), speech, 0.85)


# Compiling takes a second for each call of a network. So the next three graphs take fewer solver
# steps here than by default, and the long tests run them as they are shipped.


def test_rephase(speech):
    assert_is_remade(through("rephase", speech, solver="euler", steps=2), speech, 0.8)


def test_rephase_transformer(speech):
    assert_is_remade(through("rephase-transformer", speech, steps=2), speech, 0.8)


def assert_comes_from_the_left(ears):
    assert level_difference(ears) > 6 and 400 < time_difference(ears) < 750


def test_binaural():
    assert_comes_from_the_left(through("binaural", noise(24000), 48000, azimuth=60, steps=1))


def test_hrtf(tmp_path):
    sofa = write_sofa(tmp_path / "head.sofa")
    assert_comes_from_the_left(through("hrtf", noise(24000), 48000, azimuth=60, sofa=sofa))


def test_encode(speech):
    tokens = through("encode", speech)
    bits = 8 * (tokens >= 0).sum()
    assert bits / (len(speech) / RATE) == 3000 and tokens.max() < 2**8
    assert len(np.unique(tokens[0])) > 30


def test_decode(speech):
    assert_is_remade(hopline.load("decode").process(through("encode", speech), RATE), speech, 0.7)


def test_codec(speech):
    assert_is_remade(through("codec", speech), speech, 0.7)


def test_vad(speech):
    start, end = hopline.load("vad").process(placed(speech, 1), RATE)
    assert (start.type, end.type) == ("speech_start", "speech_end")
    np.testing.assert_allclose([end.start, end.end], [1, 5], atol=0.25)


def test_gate(speech):
    given = placed(speech, 1)
    heard = through("gate", given)
    assert decibels(heard[:12000]) < decibels(given[:12000]) - 55
    np.testing.assert_allclose(heard[24000:72000], given[24000:72000], atol=1e-6)


def test_keywords(speech):
    stop = version1.speech()[34000:]
    events = hopline.load("keywords").process(np.concatenate([speech, stop]), RATE)
    assert [event.text for event in events] == ["stop"] and events[0].end > 4


def test_captions(speech):
    tiny_whisper()
    (event,) = hopline.load("captions", **TINY).process(placed(speech, 1), RATE)
    assert event.text.lower().startswith(FIRST_WORDS)


def test_denoise_captions(speech):
    tiny_whisper()
    given = placed(speech, 1)
    made = hopline.load("denoise-captions", **TINY).process(given, RATE)
    assert_is_cleaned(made["output"], given, np.pad(speech, RATE))
    assert made["text"][0].text.lower().startswith(FIRST_WORDS)


def test_subtitle(speech, tmp_path):
    tiny_whisper()
    sound = encode(tmp_path / "talk.wav", placed(speech[: 2 * RATE], 1), RATE)
    grey = ("-f", "lavfi", "-i", "color=gray:s=160x120:r=10:d=4")
    ffmpeg(*grey, "-i", sound, "-c:v", "ffv1", "-c:a", "flac", tmp_path / "talk.mkv")
    made = run(hopline.load("subtitle", **TINY), tmp_path / "talk.mkv", tmp_path / "out.mkv")
    has_letters = frames(made, "gray").max((1, 2, 3)) > 200
    assert has_letters[14:28].all() and not has_letters[:8].any()


def test_speak(tmp_path):
    """The voice has random weights. test_speak_published.py hears a real one."""
    require("espeak-ng")
    voice = write_voice(tmp_path / "tiny.onnx")
    made = hopline.load("speak", voice=str(voice)).process("Thank you for calling.")
    (sentence,) = made["words"]
    assert [word.text for word in sentence.words] == ["Thank", "you", "for", "calling."]
    times = [time for word in sentence.words for time in (word.start, word.end)]
    assert times == sorted(times) and 0 < times[-1] <= len(made["speech"]) / RATE
    assert made["speech"].std() > 0.01


def assert_is_less_grainy(seen, clean):
    assert psnr(clean, seen) > psnr(clean, grainy(clean)) + 5


def test_video_denoise():
    clean = scene(24, 37, 21, speed=0)
    assert_is_less_grainy(hopline.load("video-denoise").process(grainy(clean), 30), clean)


def test_video_denoise_fast():
    clean = scene(24, 37, 21, speed=0)
    assert_is_less_grainy(hopline.load("video-denoise-fast").process(grainy(clean), 30), clean)


def test_call(speech, noisy):
    clean = scene(120, 37, 21, speed=0)
    with hopline.load("call").open({"sound": RATE, "picture": 30}, size=(37, 21)) as stream:
        parts = [stream.push({"sound": noisy, "picture": grainy(clean)}), stream.flush()]
    assert_is_cleaned(np.concatenate([part["clean_sound"] for part in parts]), noisy, speech)
    assert_is_less_grainy(np.concatenate([part["clean_picture"] for part in parts]), clean)


def test_upscale():
    clean = scene(6, 128, 96)
    small = clean.reshape(6, 48, 2, 64, 2, 3).mean((2, 4)).round().astype(np.uint8)
    blocky = small.repeat(2, 1).repeat(2, 2)
    assert psnr(clean, hopline.load("upscale").process(small, 30)) > psnr(clean, blocky) + 1


def test_blur(tmp_path):
    size = (98, 54)
    frame = rooms.in_front(rooms.disc(*size), rooms.wall(*size, letter_share=0.2))
    (seen,) = hopline.load("blur", model=made_up_segmenter(tmp_path)).process(frame[None], 30)
    person, room = rooms.disc(*size, radius=0.2) == 1, rooms.disc(*size, radius=0.42) == 0
    assert np.array_equal(seen[person], frame[person])
    assert rooms.detail(seen)[room].mean() < 0.1 * rooms.detail(frame)[room].mean()
