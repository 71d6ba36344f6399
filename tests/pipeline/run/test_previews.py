"""A run on a part of a file, and into a codec and a bit rate of the user's choice."""

import pytest

import hopline

from support.commands import invoke
from support.graphs import noise
from support.programs import decode, encode
from support.streams import assert_close
from support.video import frames, make, run, tracks

SOUND = noise(1, 6 * 44100)


@pytest.fixture
def source(tmp_path):
    return encode(tmp_path / "a.flac", SOUND, 44100)


def test_a_preview_has_its_part_of_the_sound(source, tmp_path):
    part = tmp_path / "part.wav"
    invoke("run", "copy", "-i", source, "-o", part, "--start", 2.5, "--duration", 1.25)
    assert_close(decode(part), SOUND[:, 110250:165375])
    with pytest.raises(hopline.HoplineError, match=r"ends at 6\.00 s"):
        invoke("run", "copy", "-i", source, "-o", tmp_path / "late.wav", "--start", 7)


def test_a_codec_and_a_bit_rate_can_be_chosen(source, tmp_path):
    small = tmp_path / "small.mp4"
    invoke("run", "copy", "-i", source, "-o", small, "--codec", "mp3", "--bit-rate", "48k")
    (track,) = tracks(small)
    assert track["codec_name"] == "mp3" and abs(int(track["bit_rate"]) - 48000) < 1000


def test_a_preview_of_a_video_starts_between_key_frames_with_its_sound(tmp_path):
    flash = "color=black:s=32x32:r=25:d=9,negate=enable='between(t,7.39,7.41)'"
    click = "aevalsrc='0.8*between(t,7.4,7.4001)':s=48000:d=9"
    source = make(tmp_path / "a.mp4", flash, click, options="-g 100")
    part = run("copy", source, tmp_path / "b.mp4", start=7, seconds=1)
    seen = frames(part, "gray")
    assert len(seen) == 25 and seen.mean((1, 2, 3)).argmax() == 10
    assert abs(decode(part).argmax() / 48000 - 0.4) < 0.002
