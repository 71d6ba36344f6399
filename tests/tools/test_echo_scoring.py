import numpy as np
import pytest

import hopline
from hopline.tools import scoring
from hopline.tools.scoring import echo, peers
from hopline.tools.train.calls import Calls
from hopline.tools.train.excerpts import Recordings

from support.calls import echo_of, far_voice, near_voice
from support.graphs import decibels, noise
from support.programs import DATA, encode, needs_data


def test_a_simulated_call_holds_only_the_talkers_asked_for():
    calls = Calls(Recordings([[far_voice()], [near_voice()]], 16000), None, [], 64000)
    for seed in range(6):
        far_only, double = (calls.call(np.random.default_rng(seed), x) for x in ("far", "double"))
        assert not far_only.voice.any()
        assert decibels(far_only.echo) > decibels(far_only.noise)
        assert abs(decibels(double.echo) - decibels(double.voice)) < 25
    again = calls.call(np.random.default_rng(5), "double")
    assert np.array_equal(again.near, double.near)


def test_recorded_calls_are_scored_by_who_talks(tmp_path):
    pytest.importorskip("speechmos")
    for name, voice in (("a_farend", 0), ("b_doubletalk", near_voice())):
        encode(tmp_path / f"{name}_mic.wav", echo_of(far_voice()) + voice, 16000)
        encode(tmp_path / f"{name}_lpb.flac", far_voice(), 16000)
    means = scoring.means(list(scoring.cases(hopline.load("cancel-echo"), None, calls=tmp_path)))
    assert means["output"].keys() == {"far_echo", "double_echo", "double_voice"}
    assert means["output"]["far_echo"] > means["input"]["far_echo"] + 1.5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["take"], "there are no calls"),
        (["farend_mic"], "has no partner"),
        (["take_mic", "take_lpb"], "does not say who talks"),
        (["farend_mic", "farend_lpb"], "under a second long"),
    ],
)
def test_a_folder_that_holds_no_usable_calls_is_refused(names, message, tmp_path):
    for name in names:
        encode(tmp_path / f"{name}.wav", far_voice()[:4000], 16000)
    with pytest.raises(hopline.HoplineError, match=message):
        list(echo.recorded_calls(tmp_path))


def test_webrtc_is_aligned_and_cancels():
    pytest.importorskip("livekit.rtc")
    sound = noise(32001)
    heard = peers.webrtc(sound, 0 * sound)
    assert heard.shape == sound.shape
    assert np.argmax([np.roll(heard, shift) @ sound for shift in range(-5, 6)]) == 5
    near = echo_of(far_voice())
    assert decibels(peers.webrtc(near, far_voice())[48000:]) < decibels(near) - 20


@needs_data
@pytest.mark.long
def test_it_beats_webrtc_on_rooms_and_voices_that_it_never_trained_on():
    pytest.importorskip("livekit.rtc")
    graph = hopline.load("cancel-echo")
    cases = scoring.cases(graph, DATA / "speech/test", rooms=DATA / "rooms", peers=["webrtc"])
    means = scoring.means(list(cases))
    ours, theirs = means["output"], means["webrtc"]
    assert ours["far_echo"] >= theirs["far_echo"]
    assert ours["double_echo"] >= theirs["double_echo"]
    assert ours["double_voice"] >= theirs["double_voice"] + 0.4
