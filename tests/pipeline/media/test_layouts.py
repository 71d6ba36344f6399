"""Each channel keeps its speaker, or the run is refused."""

import re

import numpy as np
import pytest

import hopline
from hopline.tools.recordings import read_whole

from support.graphs import noise, tone
from support.programs import decode, encode, ffmpeg
from support.video import make, run, sound_of

LAYOUTS = {
    "2.1": "FL FR LFE",
    "3.0": "FL FR FC",
    "4.0": "FL FR FC BC",
    "quad": "FL FR BL BR",
    "quad(side)": "FL FR SL SR",
    "5.0": "FL FR FC BL BR",
    "5.0(side)": "FL FR FC SL SR",
    "5.1": "FL FR FC LFE BL BR",
    "5.1(side)": "FL FR FC LFE SL SR",
    "6.0": "FL FR FC BC SL SR",
    "hexagonal": "FL FR FC BL BR BC",
    "6.1": "FL FR FC LFE BC SL SR",
    "6.1(back)": "FL FR FC LFE BL BR BC",
    "7.1": "FL FR FC LFE BL BR SL SR",
    "7.1(wide)": "FL FR FC LFE BL BR FLC FRC",
}
ALWAYS_WRITTEN = {
    ("wav", "pcm"): list(LAYOUTS),
    ("flac", "flac"): list(LAYOUTS),
    ("opus", "opus"): ["3.0", "quad", "5.0", "5.0(side)", "5.1", "6.1", "6.1(back)", "7.1"],
    ("m4a", "alac"): ["3.0", "4.0", "5.0", "5.1(side)", "6.1", "7.1(wide)"],
    ("m4a", "aac"): ["3.0", "4.0", "5.0(side)", "5.1", "5.1(side)", "7.1"],
    ("mka", "ac3"): ["2.1", "4.0", "5.1"],
    ("ts", "aac"): ["5.1", "5.1(side)"],
    ("webm", "opus"): ["5.0", "6.1"],
    ("mka", "flac"): ["4.0", "5.1", "7.1"],
    ("mov", "pcm"): ["quad", "5.1", "7.1"],
    ("aiff", "pcm"): ["quad", "5.1", "6.1"],
    ("ogg", "flac"): ["quad", "5.1", "7.1"],
}


def pitches_by_speaker(paths, folder):
    """For each file, by one run of FFmpeg. A single pair of surrounds may be called side or back."""
    inputs, listed, decoded = [], [], []
    for number, path in enumerate(paths):
        inputs += ["-guess_layout_max", 0, "-i", path]
        listed += ["-map", number]
        decoded += ["-map", number, "-f", "f32le", folder / f"{number}.raw"]
    listing = ffmpeg(*inputs, *listed, "-f", "framecrc", "-", *decoded).decode()
    layouts = re.findall(r"#channel_layout_name \d+: (.*)", listing)
    assert len(layouts) == len(paths)
    for number, layout in enumerate(layouts):
        names = (LAYOUTS[layout] if layout == "7.1" else LAYOUTS[layout].replace("S", "B")).split()
        sound = np.fromfile(folder / f"{number}.raw", "f").reshape(-1, len(names))[2400:7200]
        yield dict(zip(names, abs(np.fft.rfft(sound.T)).argmax(1).tolist(), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_channel_comes_out_in_its_place_or_its_layout_is_refused(layout, tmp_path):
    speakers = LAYOUTS[layout].split()
    x = [tone(60 if x == "LFE" else 300 + 100 * n, 48000, 0.2) for n, x in enumerate(speakers)]
    mapping = f"channelmap=map={'|'.join(map(str, range(len(x))))}:channel_layout={layout}"
    source = encode(tmp_path / "in.wav", np.stack(x), 48000, "-af", mapping)
    targets = []
    for (suffix, codec), written in ALWAYS_WRITTEN.items():
        try:
            targets.append(run("copy", source, tmp_path / f"{codec}.{suffix}", [codec]))
        except hopline.HoplineError as error:
            assert layout not in written
            assert f"the layout {layout}" in str(error) or "can hold 6 channels" in str(error)
    expected, *found = pitches_by_speaker([source, *targets], tmp_path)
    assert dict(zip(targets, found, strict=True)) == dict.fromkeys(targets, expected)


def test_7_1_keeps_the_order_that_aiff_gives_it(tmp_path):
    source = encode(tmp_path / "in.aiff", noise(8, 999), 48000)
    assert np.array_equal(decode(run("copy", source, tmp_path / "out.aiff"), 8), decode(source, 8))


def test_a_stereo_downmix_is_stereo(tmp_path):
    source = make(
        tmp_path / "in.mov", "sine=d=0.2,pan=downmix|c0=c0|c1=c0", options="-c:a pcm_s16le"
    )
    assert sound_of(source)["channel_layout"] == "downmix"
    assert sound_of(run("copy", source, tmp_path / "out.mp3"))["channel_layout"] == "stereo"


def test_a_layout_can_be_given_up(tmp_path):
    source = make(tmp_path / "in.wav", "sine=d=0.2,pan=4.0|c0=c0|c1=c0|c2=c0|c3=c0")
    assert sound_of(run("copy", source, tmp_path / "out.opus", allow=["layout"]))["channels"] == 4


def test_a_recorder_s_unnamed_tracks_get_no_positions_and_no_bass_channel(tmp_path):
    x = np.stack([tone(1000 * n, 48000, 0.2) for n in range(1, 7)])
    content = bytearray(encode(source := tmp_path / "in.wav", x, 48000).read_bytes())
    content[40:44] = bytes(4)  # the mask of speakers
    source.write_bytes(content)
    assert "channel_layout" not in sound_of(run("copy", source, tmp_path / "out.wav"))
    heard = read_whole(run("copy", source, tmp_path / "out.opus"))[0]
    np.testing.assert_allclose(heard.std(1), x.std(1), rtol=0.1)
    with pytest.raises(hopline.HoplineError, match="name no layout"):
        run("copy", source, tmp_path / "out.m4a")
