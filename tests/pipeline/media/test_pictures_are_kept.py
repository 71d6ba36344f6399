"""With no flag, video keeps its codec, depth, light levels, transparency, fields and shape."""

import struct
from fractions import Fraction

import numpy as np
import pytest

import hopline
from hopline.graph.spec import Spec
from hopline.media.pixel_shape import _children, _element
from hopline.media.pixels import Converter

from support.graphs import load
from support.programs import ffmpeg
from support.video import encoded, ffprobe, frames, make, psnr, run, stamps, tracks

PICTURE = "testsrc2=s=96x64:r=25:d=0.4"
RAMP = "color=s=256x64:r=25:d=0.2,format=yuv420p10le,geq=lum=400+X:cb=500:cr=530"
HALF_CLEAR = "testsrc2=s=96x64:r=25:d=0.4,format=rgba,geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='255*gte(X,32+2*N)'"
HDR = (
    "-c:v libx265 -color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc -x265-params "
    "log-level=none:pools=1:lossless={}:max-cll=1000,400:master-display="
    "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
)


def through(folder, nodes="", colour="native"):
    lines = [f"input: {{type: video_in, colour: {colour}}}", nodes, "output: {type: video_out}"]
    return load(folder, "\n".join(filter(None, lines)))


def picture_of(path):
    return tracks(path, "video")[0]


def raw(path, layout, *before):
    return ffmpeg(
        *before,
        "-i",
        path,
        "-an",
        "-fps_mode",
        "passthrough",
        "-f",
        "rawvideo",
        "-pix_fmt",
        layout,
        "-",
    )


def deep_luma(path):
    track = picture_of(path)
    planes = np.frombuffer(raw(path, "yuv444p10le"), "<u2")
    return planes.reshape(-1, 3, track["height"], track["width"])[:, 0].astype(int)


def alpha(path):
    track = picture_of(path)
    decoder = ("-c:v", "libvpx-vp9") if track["codec_name"] == "vp9" else ()
    pixels = np.frombuffer(raw(path, "rgba", *decoder), np.uint8)
    return pixels.reshape(-1, track["height"], track["width"], 4)[..., 3].astype(int)


@pytest.mark.parametrize(
    ("suffix", "layout", "options"),
    [
        ("mkv", "yuv444p", "-c:v ffv1"),
        ("mkv", "yuv411p", "-c:v ffv1"),
        ("mkv", "yuv422p10le", "-c:v ffv1"),
        ("mkv", "gbrp12le", "-c:v ffv1"),
        ("mkv", "yuva444p16le", "-c:v ffv1"),
        ("mkv", "gray16le", "-c:v ffv1"),
        ("mkv", "bgr0", "-c:v ffv1"),
        ("mov", "rgb24", "-c:v qtrle"),
        ("mov", "rgb48be", "-c:v png"),
        ("mov", "yuv422p10le", "-c:v v210"),
        ("mp4", "yuv420p", "-c:v libx264 -qp 0"),
        ("mp4", "gbrp", "-c:v libx264rgb -qp 0"),
        ("mp4", "yuv420p10le", "-c:v libx265 -x265-params lossless=1:log-level=none:pools=1"),
        ("webm", "yuv420p", "-c:v libvpx-vp9 -lossless 1"),
        ("y4m", "yuv422p10le", "-strict -1"),
    ],
)
def test_lossless_video_comes_out_the_same(suffix, layout, options, tmp_path):
    grainy = f"{PICTURE},format=yuv444p16le,scale=100:68,scale=96:64"
    source = make(tmp_path / f"in.{suffix}", grainy, options=f"-pix_fmt {layout} {options}")
    target = run("copy", source, tmp_path / f"out.{suffix}")
    for key in ("codec_name", "pix_fmt"):
        assert picture_of(target)[key] == picture_of(source)[key]
    assert raw(target, layout) == raw(source, layout)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_lossless_codec_that_we_cannot_write_becomes_another(suffix, tmp_path):
    source = make(tmp_path / f"in.{suffix}", PICTURE, options="-c:v utvideo -pix_fmt yuv422p")
    target = run("copy", source, tmp_path / "out.mkv")
    assert raw(target, "yuv422p") == raw(source, "yuv422p")


def test_start_keeps_the_codec_of_a_track_that_would_have_been_copied(tmp_path):
    source = make(tmp_path / "in.mov", PICTURE, "sine=d=0.4", options="-c:v prores_ks")
    for start in (0, 0.2):
        target = run("copy", source, tmp_path / f"{start}.mkv", start=start)
        assert picture_of(target)["codec_name"] == "prores"


def test_closed_captions_are_not_lost_unasked(tmp_path):
    plain = make(tmp_path / "plain.m2v", PICTURE).read_bytes()
    first_slice, captions = b"\0\0\1\1", b"\0\0\1\xb2GA94\3\x41\xff\xfcHi\xff"
    (stream := tmp_path / "in.m2v").write_bytes(plain.replace(first_slice, captions + first_slice))
    ffmpeg("-fflags", "+genpts", "-i", stream, "-c", "copy", source := tmp_path / "in.ts")
    with pytest.raises(hopline.HoplineError, match=r"(?s)closed captions.*allow_loss='tracks'"):
        run("copy", source, tmp_path / "out.ts")
    assert len(frames(run("copy", source, tmp_path / "out.ts", allow=["tracks"]))) == 10


def test_start_keeps_a_lossless_picture_that_goes_round_the_graph(tmp_path):
    options = "-c:v ffv1 -pix_fmt yuv444p10le -c:a flac"
    source = make(tmp_path / "in.mkv", PICTURE, "sine=d=0.4", options=options)
    target = run("copy", source, tmp_path / "out.mkv", start=0.2)
    assert np.array_equal(deep_luma(target), deep_luma(source)[5:])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp4", "-c:v libx264 -crf 6"),
        ("mp4", "-c:v libx264 -crf 35"),
        ("mkv", "-c:v libx264 -crf 12 -pix_fmt yuv422p10le"),
        ("mp4", "-c:v libx265 -crf 8 -x265-params log-level=none:pools=1"),
        ("webm", "-c:v libvpx-vp9 -crf 8 -b:v 0 -cpu-used 5"),
        ("webm", "-c:v libvpx -b:v 1M"),
        ("mp4", "-c:v mpeg4 -q:v 2"),
        ("ts", "-c:v mpeg2video -q:v 2"),
        ("mov", "-c:v mjpeg -q:v 2"),
        ("mov", "-c:v prores_ks -profile:v 2"),
        ("mov", "-c:v dnxhd -profile:v dnxhr_hq -pix_fmt yuv422p"),
    ],
)
def test_a_lossy_codec_stays_itself_and_its_bit_rate_does_not_fall(suffix, options, tmp_path):
    grainy = "testsrc2=s=256x128:r=25:d=1,noise=alls=12:allf=t"
    source = make(tmp_path / f"in.{suffix}", grainy, options=options)
    target = run("copy", source, tmp_path / f"out.{suffix}")
    for key in ("codec_name", "pix_fmt"):
        assert picture_of(target)[key] == picture_of(source)[key]
    assert len(encoded(target, "v")) > 0.9 * len(encoded(source, "v"))
    assert psnr(frames(source, "gray"), frames(target, "gray")) > 36


def light_levels(path):
    first = ffprobe(path, "-select_streams", "v", "-show_frames", "-read_intervals", "%+#1")
    sides = [
        *first["frames"][0].get("side_data_list", []),
        *picture_of(path).get("side_data_list", []),
    ]
    found = {key: value for side in sides for key, value in side.items()}
    keys = (
        "red_x",
        "green_y",
        "white_point_x",
        "min_luminance",
        "max_luminance",
        "max_content",
        "max_average",
    )
    return [float(Fraction(found[key])) for key in keys]


LEVELS = pytest.approx([0.68, 0.69, 0.3127, 0.005, 1000, 1000, 400], rel=0.01)


@pytest.mark.parametrize(
    ("graph", "suffix"),
    [
        ("copy", "mp4"),
        ("copy", "webm"),
        ("copy", "ts"),
        ("upscale", "mov"),
        ("video-denoise", "mkv"),
    ],
)
def test_hdr_keeps_its_depth_and_light_levels(graph, suffix, tmp_path):
    source = make(tmp_path / "in.mp4", RAMP, options=HDR.format(0))
    target = run(graph, source, tmp_path / f"out.{suffix}")
    found = [picture_of(target)[key] for key in ("pix_fmt", "color_transfer", "color_primaries")]
    assert found == ["yuv420p10le", "smpte2084", "bt2020"] and light_levels(target) == LEVELS


@pytest.mark.parametrize(
    ("nodes", "colour"),
    [
        ("", "rgb"),
        ("own: {type: torch, module: 'torch.nn:Identity'}", "rgb"),
        ("seldom: {type: latest, path: video-denoise}", "native"),
        ("large: {type: upscale}", "native"),
        ("clean: {type: video_denoise}", "native"),
        ("tall: {type: resize, width: 256, height: 128}", "native"),
        ("other: {type: colour, to: bt709-full}\nback: {type: colour, to: bt2020}", "native"),
        ("words: {type: text, text: a, at: bottom}\nslow: {type: frame_rate, rate: 10}", "native"),
        ("both: {type: side_by_side, from: [input, input], vertical: true}", "rgb"),
    ],
)
def test_every_level_of_a_deep_ramp_survives_the_nodes(nodes, colour, tmp_path):
    source = make(tmp_path / "in.mkv", RAMP, options=HDR.format(1))
    row = deep_luma(run(through(tmp_path, nodes, colour), source, tmp_path / "out.mkv"))[-1, 8]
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
    assert picture_of(target)["codec_name"] == "ffv1" and light_levels(target) == LEVELS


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


@pytest.mark.parametrize(
    ("given", "options", "made"),
    [
        ("mov", "-c:v qtrle", "mov"),
        ("mov", "-c:v prores_ks -pix_fmt yuva444p10le", "mov"),
        ("mov", "-c:v png", "mkv"),
        ("mov", "-c:v qtrle", "webm"),
        ("webm", "-c:v libvpx-vp9 -pix_fmt yuva420p", "webm"),
        ("webm", "-c:v libvpx-vp9 -pix_fmt yuva420p", "mov"),
    ],
)
def test_transparency_is_kept_where_the_format_holds_it(given, options, made, tmp_path):
    source = make(tmp_path / f"in.{given}", HALF_CLEAR, options=options)
    target = run("copy", source, tmp_path / f"out.{made}")
    assert abs(alpha(target) - alpha(source)).mean() < 1 and alpha(target).std() > 100


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("large: {type: upscale}", lambda a: a.repeat(2, 1).repeat(2, 2)),
        ("part: {type: crop, x: 24, y: 0, width: 40, height: 20}", lambda a: a[:, :20, 24:64]),
        ("slow: {type: frame_rate, rate: 25/2}", lambda a: a[::2]),
        ("both: {type: side_by_side, from: [input, input]}", lambda a: np.tile(a, 2)),
    ],
    ids=["upscale", "crop", "frame_rate", "side_by_side"],
)
def test_transparency_moves_with_the_picture(nodes, expected, tmp_path):
    source = make(tmp_path / "in.mov", HALF_CLEAR, options="-c:v qtrle")
    target = run(through(tmp_path, nodes), source, tmp_path / "out.mov")
    assert np.array_equal(alpha(target) > 127, expected(alpha(source)) > 127)


def test_transparency_that_would_be_lost_is_refused_only_where_it_has_a_place(tmp_path):
    source = make(tmp_path / "in.mov", HALF_CLEAR, options="-c:v qtrle")
    lettered = through(tmp_path, "words: {type: text, text: a}")
    for graph, codec in ((lettered, []), ("copy", ["h264"])):
        with pytest.raises(hopline.HoplineError, match="allow_loss='transparency'"):
            run(graph, source, tmp_path / "out.mov", codec)
    assert alpha(run(lettered, source, tmp_path / "out.mov", allow=["transparency"])).min() == 255
    assert picture_of(run(lettered, source, tmp_path / "out.mp4"))["pix_fmt"] == "yuv420p"
    opaque = make(tmp_path / "opaque.gif", PICTURE)
    assert picture_of(run(lettered, opaque, tmp_path / "gif.mov"))["codec_name"] == "h264"


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(
    ("suffix", "options"), [("mkv", "-c:v ffv1"), ("ts", "-c:v mpeg2video -q:v 1")]
)
def test_each_field_of_interlaced_video_becomes_a_frame(order, suffix, options, tmp_path):
    moving = "color=s=96x64:r=50:d=0.4,geq=lum='16+200*between(X,4*N,4*N+8)':cb=128:cr=128"
    woven = f"{moving},interlace=scan={order}:lowpass=off"
    flags = f"-flags +ilme+ildct -top {int(order == 'tff')}"
    source = make(tmp_path / f"in.{suffix}", woven, options=f"{options} {flags}")
    target = run("copy", source, tmp_path / "out.mp4", quality=5)
    assert psnr(frames(make(tmp_path / "whole.y4m", moving), "gray"), frames(target, "gray")) > 30
    np.testing.assert_allclose(stamps(target), np.arange(20) / 50, atol=0.001)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm", "ts", "y4m"])
def test_the_shape_of_pixels_survives_every_container(suffix, tmp_path):
    source = make(tmp_path / "in.mp4", "testsrc2=s=90x72:d=0.2,setsar=64/45")
    once = run("copy", source, tmp_path / f"once.{suffix}")
    twice = run("copy", once, tmp_path / f"twice.{suffix}")
    assert [picture_of(x)["display_aspect_ratio"] for x in (once, twice)] == ["16:9"] * 2


def test_a_copied_track_keeps_the_shape_that_its_container_gave_it(tmp_path):
    options = "-aspect 16:9 -metadata:s:v title=Wide"
    source = make(tmp_path / "in.webm", "testsrc2=s=90x72:d=0.2", "sine=d=0.2", options=options)
    for suffix in ("mp4", "mkv", "webm"):
        found = picture_of(run("copy", source, tmp_path / f"out.{suffix}"))
        assert found["display_aspect_ratio"] == "16:9"
    assert found["tags"]["title"] == "Wide"


@pytest.mark.parametrize(
    ("given", "size", "expected"),
    [
        ("64/45", "width: 128, height: 72", "1:1"),
        ("64/45", "width: 60", "64:45"),
        ("1", "width: 48", "1:1"),
        ("1", "width: 64, height: 64", "5:4"),
    ],
)
def test_resize_keeps_the_shape_of_the_picture(given, size, expected, tmp_path):
    source = make(tmp_path / "in.mp4", f"testsrc2=s=90x72:d=0.2,setsar={given}")
    target = run(through(tmp_path, f"new: {{type: resize, {size}}}"), source, tmp_path / "out.mp4")
    assert picture_of(target)["sample_aspect_ratio"] == expected


def test_a_film_that_changes_size_is_read_whole_and_undistorted(tmp_path):
    sizes = ("32x32", "128x64", "64x32")
    parts = [
        make(tmp_path / f"{x}.ts", f"color=white:s={x}:r=10:d=1", options="-c:v libx264")
        for x in sizes
    ]
    (joined := tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    lit = frames(run("copy", joined, tmp_path / "out.mkv"), "gray")[..., 0] > 128
    assert lit.shape == (30, 64, 128) and lit[10:].all()
    assert lit[:10, :, 32:96].all() and lit[:10].mean() == 0.5


def test_smpte_240m_is_read_by_its_own_matrix(tmp_path):
    options = (
        "-vf scale=out_color_matrix=smpte240m -pix_fmt yuv444p -colorspace smpte240m -c:v ffv1"
    )
    source = make(tmp_path / "in.mkv", "color=0x20c040:s=16x16:d=0.1,format=rgb24", options=options)
    seen = np.load(run(through(tmp_path, colour="rgb"), source, tmp_path / "out.npy"))
    assert abs(seen[:, 8, 8, 0] - np.array([0x20, 0xC0, 0x40])).max() <= 2
    assert picture_of(run("copy", source, tmp_path / "out.mp4"))["color_space"] == "smpte240m"


def test_chroma_stands_where_its_tag_says(tmp_path):
    ramp = "color=s=32x16:d=0.1,format=yuv444p,geq=lum=128:cb=64+4*X:cr=128"
    source = make(tmp_path / "in.y4m", ramp)
    target = run("copy", source, tmp_path / "out.mp4", quality=1)
    blue = np.frombuffer(raw(target, "yuv420p"), np.uint8)[512:640].reshape(8, 16)
    assert picture_of(target)["chroma_location"] == "left"
    assert abs((blue - (64 + 8 * np.arange(16.0)))[:, 1:].mean()) < 0.5  # centred would be 2
    for given, options in (("left", "-c:v libx264"), ("center", "-c:v mjpeg -pix_fmt yuvj420p")):
        source = make(tmp_path / f"{given}.mov", PICTURE, options=options)
        assert (
            picture_of(run("copy", source, tmp_path / f"{given}.mp4"))["chroma_location"] == given
        )


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "y4m"])
def test_a_single_tiny_frame_is_read_back(suffix, tmp_path):
    source = make(tmp_path / "in.y4m", "color=s=2x2:d=0.04")
    back = run("copy", run("copy", source, tmp_path / f"out.{suffix}"), tmp_path / "back.y4m")
    assert frames(back).shape == (1, 2, 2, 3)


@pytest.mark.parametrize("start", [0.5, 7, 11])
@pytest.mark.parametrize("suffix", ["ts", "flv", "avi", "h264", "mpg", "gif", "mkv"])
def test_start_finds_its_frame_however_the_format_seeks(suffix, start, tmp_path):
    options = "" if suffix == "gif" else "-c:v libx264 -g 100 -sc_threshold 0 -bf 0"
    counter = "color=s=32x32:r=10:d=14,geq=lum=20+1.5*N:cb=128:cr=128"
    source = make(tmp_path / f"in.{suffix}", counter, options=options)
    seen = frames(run("copy", source, tmp_path / "out.y4m", start=start))
    expected = frames(source)[round(10 * start) :]
    assert len(seen) == len(expected) and abs(seen.mean() - expected.mean()) < 3


def test_h264_in_avi_is_evenly_timed_though_its_frames_are_stored_out_of_order(tmp_path):
    source = make(tmp_path / "in.avi", PICTURE, options="-c:v libx264 -bf 3")
    assert np.allclose(stamps(run("copy", source, tmp_path / "out.mp4")), np.arange(10) / 25)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("webm", "libvpx-vp9"), ("webm", "libvpx"), ("mp4", "mjpeg")]
)
def test_a_codec_that_takes_odd_sides_keeps_them(suffix, codec, tmp_path):
    source = make(tmp_path / f"in.{suffix}", f"{PICTURE},scale=97:65", options=f"-c:v {codec}")
    target = run("copy", source, tmp_path / f"out.{suffix}")
    assert picture_of(target)["codec_name"] == picture_of(source)["codec_name"]
    assert psnr(frames(source), frames(target)) > 33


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


@pytest.mark.parametrize(("start", "times"), [(1, [0, 1, 3]), (5, [0])])
def test_a_part_begins_with_the_slide_that_is_on_screen(start, times, tmp_path):
    source = make(tmp_path / "in.mp4", "testsrc2=s=96x64:r=0.5:d=6", "sine=d=6")
    target = run("copy", source, tmp_path / "out.mp4", start=start)
    assert np.allclose(stamps(target), times)
    assert psnr(frames(source)[start // 2], frames(target)[0]) > 35


def test_duration_leaves_out_the_frame_at_its_end(tmp_path):
    source = make(tmp_path / "in.mp4", "testsrc2=s=96x64:r=25:d=1")
    assert len(frames(run("copy", source, tmp_path / "out.mp4", seconds=0.4))) == 10
