"""Files from encoders, editors and phones, each into its own format, as ffprobe sees them."""

import re
import warnings

import pytest

import hopline

from support.graphs import load
from support.programs import DATA, ffmpeg, needs_data
from support.video import ffprobe, run

NAMES = sorted(path.name for path in (DATA / "formats").glob("*"))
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


def length(path, track):
    """In frames or in samples, as decoded."""
    chosen = ("-i", path, "-map", f"0:{track['index']}")
    if track["codec_type"] == "audio":
        return len(ffmpeg(*chosen, "-ac", 1, "-f", "u8", "-"))
    return ffmpeg(*chosen, "-fps_mode", "passthrough", "-f", "framecrc", "-").count(b"\n0,")


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    nodes = "input: {type: audio_in}\nlevel: {type: gain, db: -1}\noutput: {type: audio_out}"
    return {"copy": hopline.load("copy"), "gain": load(tmp_path_factory.mktemp("gain"), nodes)}


@needs_data
@pytest.mark.parametrize("graph", ["copy", "gain"])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_comes_out_as_it_went_in(name, graph, graphs, tmp_path):
    source, target = DATA / "formats" / name, tmp_path / name.replace(".wma", ".wav")
    if name.endswith(".wma") or (name.startswith("codecs") and graph == "gain"):
        # FFmpeg itself cannot open that WMA, and those films are silent.
        with pytest.raises(hopline.HoplineError, match=r"cannot decode|has no sound"):
            run(graphs[graph], source, target)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*samples clipped")
        run(graphs[graph], source, target)
    before, after = described(source), described(target)
    dropped = OF_THE_OLD_LEVEL if graph == "gain" else ()
    assert tags(after["format"]) == tags(before["format"], dropped)
    assert after["chapters"] == before["chapters"]
    for old, new in zip(before["streams"], after["streams"], strict=True):
        stated = [key for key in (*OF_A_TRACK, "width", "height") if key in old]
        assert {key: new.get(key) for key in stated} == {key: old[key] for key in stated}
        assert tags(old, dropped).items() <= tags(new).items()
        assert depth(new) >= depth(old)
        is_lossy_sound = old["codec_name"] in ("aac", "mp3", "opus", "vorbis")
        if is_lossy_sound and "bit_rate" in old:
            assert int(new["bit_rate"]) > 0.95 * int(old["bit_rate"])
        # The ffmpeg command keeps the padding of the last packet of AAC, and of Vorbis in WebM.
        slack = 1024 if old["codec_name"] in ("aac", "vorbis") else 0
        assert abs(length(target, new) - length(source, old)) <= slack
