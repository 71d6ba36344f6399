"""Deep and HDR video keeps its levels and its light levels, or the run is refused."""

import struct
from fractions import Fraction

import numpy as np
import pytest

import hopline
from hopline.graph.spec import Spec
from hopline.media.pixel_shape import _children, _element
from hopline.media.pixels import Converter

from support.programs import ffmpeg
from support.video import (
    ffprobe,
    frames,
    make,
    picture_of,
    raw_frames,
    run,
    through,
)

RAMP = "color=s=256x64:r=25:d=0.2,format=yuv420p10le,geq=lum=400+X:cb=500:cr=530"
HDR = (
    "-c:v libx265 -color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc -x265-params "
    "log-level=none:pools=1:lossless={}:max-cll=1000,400:master-display="
    "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
)
LEVELS = {
    "red_x": 0.68,
    "green_y": 0.69,
    "white_point_x": 0.3127,
    "min_luminance": 0.005,
    "max_luminance": 1000,
    "max_content": 1000,
    "max_average": 400,
}


def deep_row(path):
    """One row of the last frame's luma, in 10 bits."""
    track = picture_of(path)
    planes = np.frombuffer(raw_frames(path, "yuv444p10le"), "<u2")
    return planes.reshape(-1, 3, track["height"], track["width"])[-1, 0, 8].astype(int)


def track_and_light_levels(path):
    shown = ("-select_streams", "v", "-show_streams", "-show_frames", "-read_intervals", "%+#1")
    found = ffprobe(path, *shown)
    frame, track = found["frames"][0], found["streams"][0]
    sides = [*frame.get("side_data_list", []), *track.get("side_data_list", [])]
    values = {key: value for side in sides for key, value in side.items()}
    return track, {key: float(Fraction(values[key])) for key in LEVELS}


@pytest.mark.parametrize(
    ("graph", "suffix"),
    [
        ("copy", "mp4"),
        ("copy", "webm"),
        ("copy", "ts"),
        ("upscale", "mov"),
        ("copy", "mkv"),
        pytest.param("video-denoise", "mkv", marks=pytest.mark.long),
    ],
)
def test_hdr_keeps_its_depth_and_light_levels(graph, suffix, tmp_path):
    source = make(tmp_path / "in.mp4", RAMP, options=HDR.format(0))
    target = run(graph, source, tmp_path / f"out.{suffix}")
    track, levels = track_and_light_levels(target)
    found = [track[key] for key in ("pix_fmt", "color_transfer", "color_primaries")]
    assert found == ["yuv420p10le", "smpte2084", "bt2020"]
    assert levels == pytest.approx(LEVELS, rel=0.01)


@pytest.mark.parametrize(
    ("nodes", "colour"),
    [
        ("", "rgb"),
        ("own: {type: torch, module: 'torch.nn:Identity'}", "rgb"),
        ("seldom: {type: latest, path: copy}", "native"),
        pytest.param(
            "seldom: {type: latest, path: video-denoise}", "native", marks=pytest.mark.long
        ),
        ("large: {type: upscale}", "native"),
        pytest.param("clean: {type: video_denoise}", "native", marks=pytest.mark.long),
        ("tall: {type: resize, width: 256, height: 128}", "native"),
        ("other: {type: colour, to: bt709-full}\nback: {type: colour, to: bt2020}", "native"),
        ("words: {type: text, text: a, at: bottom}\nslow: {type: frame_rate, rate: 10}", "native"),
        ("both: {type: side_by_side, from: [input, input], vertical: true}", "rgb"),
    ],
)
def test_every_level_of_a_deep_ramp_survives_the_nodes(nodes, colour, tmp_path):
    source = make(tmp_path / "in.mkv", RAMP, options=HDR.format(1))
    row = deep_row(run(through(tmp_path, nodes, colour), source, tmp_path / "out.mkv"))
    assert len(set(row)) > 240  # through 8 bits there would be 64
    assert abs(row - np.linspace(400, 655, len(row))).mean() < 1.5


def test_light_levels_that_only_the_container_holds_are_kept(tmp_path):
    display = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329, 1000, 0.005)
    mastering = b"".join(_element(0x55D1 + n, struct.pack(">d", x)) for n, x in enumerate(display))
    levels = (
        _element(0x55D0, mastering) + _element(0x55BC, b"\x03\xe8") + _element(0x55BD, b"\x01\x90")
    )

    def with_levels(content, path):
        return (
            b"".join(
                _element(name, with_levels(inner, path[1:]) if name == path[0] else inner)
                for name, inner in _children(content)
            )
            if path
            else content + levels
        )

    options = ("-c:v", "ffv1", "-color_trc", "smpte2084", "-write_crc32", 0)
    plain = ffmpeg("-f", "lavfi", "-i", RAMP, *options, "-f", "matroska", "-")
    segment, track_list, track, video, colour = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x55B0
    source = tmp_path / "in.mkv"
    source.write_bytes(with_levels(plain, [segment, track_list, track, video, colour]))
    target = run("copy", source, tmp_path / "out.mkv")
    written, kept = track_and_light_levels(target)
    assert written["codec_name"] == "ffv1" and kept == pytest.approx(LEVELS, rel=0.01)


def test_a_codec_or_a_node_that_would_lose_depth_is_refused(tmp_path):
    source = make(tmp_path / "in.mp4", RAMP, options=HDR.format(0))
    (tmp_path / "own.py").write_text(
        "import hopline\n\nclass Negative(hopline.HostNode):\n"
        "    def process(self, frames):\n        return 255 - frames\n"
    )
    for graph, codec in (
        ("copy", ["vp9"]),
        (through(tmp_path, "own: {type: 'own.py:Negative'}"), []),
    ):
        with pytest.raises(hopline.HoplineError, match="allow_loss='depth'"):
            run(graph, source, tmp_path / "out.mkv", codec, force=True)
        target = run(graph, source, tmp_path / "out.mkv", codec, allow=["depth"], force=True)
        assert picture_of(target)["pix_fmt"] == "yuv420p"


def test_deep_frames_are_shown_as_their_bytes_would_be():
    pixels = np.random.default_rng(0).integers(90, 160, (3, 8, 8), np.uint8)
    spec = Spec.video(25, *pixels.shape[:0:-1], "bt709")
    shown = [Converter().as_rgb(x, spec) for x in (pixels, pixels / np.float32(255))]
    assert abs(shown[0].astype(int) - shown[1]).max() <= 1


@pytest.mark.parametrize("matrix", ["unknown", "bt2020nc"])
def test_dolby_vision_with_no_ordinary_picture_beneath_is_only_copied(matrix, tmp_path):
    options = f"-c:v libx265 -x265-params log-level=none:pools=1 -colorspace {matrix} -tag:v hvc1"
    source = make(tmp_path / "in.mp4", RAMP, "sine=d=0.2", options=options)
    source.write_bytes(source.read_bytes().replace(b"hvc1", b"dvh1"))
    assert picture_of(run("copy", source, tmp_path / "copy.mp4"))["codec_tag_string"] == "dvh1"
    graph, target = through(tmp_path), tmp_path / "out.mp4"
    if matrix == "unknown":
        with pytest.raises(hopline.HoplineError, match=r"(?s)profile 5.*allow_loss='depth'"):
            run(graph, source, target)
    assert len(frames(run(graph, source, target, allow=["depth"] * (matrix == "unknown")))) == 5
