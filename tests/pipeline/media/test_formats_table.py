"""Files from encoders, editors and phones, each into its own format, as ffprobe sees them."""

import functools
import re

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files
from hopline.tools.recordings import read_whole

from support.programs import DATA, ffmpeg, needs_data
from support.video import ffprobe, quieter

pytestmark = [needs_data, pytest.mark.long, pytest.mark.filterwarnings("ignore:.*samples clipped")]
UNREADABLE = "tagged-full.wma"  # FFmpeg itself cannot open it
NAMES = sorted(path.name for path in (DATA / "formats").glob("*") if path.name != UNREADABLE)
WITH_SOUND = [name for name in NAMES if not name.startswith("codecs")]
OF_A_TRACK = (
    *("codec_type", "codec_name", "sample_rate", "channels", "channel_layout", "sample_fmt"),
    *("pix_fmt", "color_range", "color_space", "color_primaries", "color_transfer"),
)
OF_THE_OLD_FILE = {"encoder", "major_brand", "minor_version", "compatible_brands", "duration"}
OF_THE_OLD_FILE |= {"vendor_id", "itunsmpb", "gapless_playback"}
OF_THE_OLD_LEVEL = (
    "replaygain_",
    "r128_",
    "itunnorm",
    "acoustid_fingerprint",
    "acoustid fingerprint",
)


def run(graph, source, target):
    (port_in,), (port_out,) = graph.inputs, graph.outputs
    assert not run_files(graph, {port_in: str(source)}, {port_out: str(target)})["damaged"]
    return target


def described(path):
    found = ffprobe(path, "-show_streams", "-show_format", "-show_chapters")
    # Hint tracks and MPEG-4 object descriptors only point into the old file's packets.
    found["streams"] = [
        x for x in found["streams"] if x["codec_tag_string"] not in ("rtp ", "mp4s")
    ]
    return found


def tags(holder, dropped=()):
    """FFmpeg 9 rewrites a missing or malformed language, in a key as in a value."""
    given = holder.get("tags", {}).items()
    named = {re.sub("^lyrics-.*", "lyrics", k.lower()): x for k, x in given if x != "und"}
    return {
        k: x for k, x in named.items() if k not in OF_THE_OLD_FILE and not k.startswith(dropped)
    }


def depth(track):
    return int(track.get("bits_per_raw_sample") or track.get("bits_per_sample") or 0)


def decoded(path, track):
    """Sound as (channels, samples), or video as a check sum for each frame."""
    chosen = ("-i", path, "-map", f"0:{track['index']}")
    if track["codec_type"] == "audio":
        samples = np.frombuffer(ffmpeg(*chosen, "-f", "f32le", "-"), "f")
        return samples.reshape(-1, track["channels"]).T
    listing = ffmpeg(*chosen, "-fps_mode", "passthrough", "-f", "framecrc", "-")
    return np.array(re.findall(rb"\n0,.*, (0x\w+)", listing))


@functools.lru_cache(1)
def original(name):
    """Its description, and each of its tracks decoded. A file's tests follow one another."""
    found = described(path := DATA / "formats" / name)
    return found, [decoded(path, track) for track in found["streams"]]


def rotation(track):
    return [side["rotation"] for side in track.get("side_data_list", []) if side.get("rotation")]


def assert_sound_is_as_long(source, target, has_video):
    (given, rate), (made, new_rate) = read_whole(source), read_whole(target)
    assert (len(made), new_rate) == (len(given), rate)
    assert abs(made.shape[1] - given.shape[1]) <= (rate // 100 if has_video else 0)
    return given.shape[1]


def is_film(found):
    pictures = (x for x in found["streams"] if x["codec_type"] == "video")
    return any(not x["disposition"]["attached_pic"] for x in pictures)


CASES = [(name, False) for name in NAMES] + [(name, True) for name in WITH_SOUND]


@pytest.mark.parametrize(("name", "is_changed"), sorted(CASES))
def test_a_file_comes_out_as_it_went_in(name, is_changed, tmp_path):
    source = DATA / "formats" / name
    target = run(quieter() if is_changed else hopline.load("copy"), source, tmp_path / name)
    (before, contents), after = original(name), described(target)
    dropped = OF_THE_OLD_LEVEL if is_changed else ()
    assert tags(after["format"]) == tags(before["format"], dropped)
    assert after["chapters"] == before["chapters"]
    for old, new, given in zip(before["streams"], after["streams"], contents, strict=True):
        stated = [key for key in (*OF_A_TRACK, "width", "height") if key in old]
        assert {key: new.get(key) for key in stated} == {key: old[key] for key in stated}
        assert tags(old, dropped).items() <= tags(new).items()
        assert depth(new) >= depth(old) and rotation(new) == rotation(old)
        assert new["disposition"]["attached_pic"] == old["disposition"]["attached_pic"]
        is_lossy_sound = old["codec_name"] in ("aac", "mp3", "opus", "vorbis")
        if is_lossy_sound and "bit_rate" in old:
            assert int(new["bit_rate"]) > 0.95 * int(old["bit_rate"])
        # The ffmpeg command keeps the padding of the last packet of AAC, and of Vorbis in WebM.
        made, slack = decoded(target, new), 1024 if old["codec_name"] in ("aac", "vorbis") else 0
        assert abs(made.shape[-1] - given.shape[-1]) <= slack
        if old["codec_type"] == "audio":
            length = assert_sound_is_as_long(source, target, is_film(before))
            assert abs(length - given.shape[1]) <= 2112  # the command keeps AAC's padding
            assert is_changed or is_lossy_sound or np.array_equal(made, given)


@pytest.mark.parametrize("name", [UNREADABLE, *sorted({*NAMES} - {*WITH_SOUND})])
def test_a_file_with_no_sound_to_read_is_refused(name, tmp_path):
    with pytest.raises(hopline.HoplineError, match=r"cannot decode|has no sound"):
        run(hopline.load("denoise"), DATA / "formats" / name, tmp_path / "out.wav")


@pytest.mark.parametrize("name", WITH_SOUND)
def test_denoise_keeps_each_file_s_codecs_rate_channels_and_length(name, tmp_path):
    source = DATA / "formats" / name
    target = run(hopline.load("denoise"), source, tmp_path / name)
    before, after = described(source), described(target)
    for key in ("codec_name", "channel_layout"):
        stated = [
            (x, y) for x, y in zip(before["streams"], after["streams"], strict=True) if key in x
        ]
        assert all(new.get(key) == old[key] for old, new in stated)
    assert_sound_is_as_long(source, target, is_film(before))
