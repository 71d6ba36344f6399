"""With no flag, video keeps its codec, bit rate, fields, shape and colour."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.graph.roles import RemovesPictureNoise

from support.programs import ffmpeg, require
from support.video import (
    frames,
    make,
    picture_of,
    psnr,
    raw_frames,
    run,
    stamps,
    through,
    track_and_size,
)

PICTURE = "testsrc2=s=96x64:r=25:d=0.4"


def as_stored(paths, folder):
    """Each file's codec with its pixel format, and its frames in that format, by one run of FFmpeg."""
    require("ffmpeg")
    command = ["ffmpeg", *(word for path in paths for word in ("-i", path))]
    outputs = [folder / f"{number}.raw" for number in range(len(paths))]
    for number, output in enumerate(outputs):
        command += ["-map", f"{number}:v", "-fps_mode", "passthrough", "-f", "rawvideo", output]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    stored = re.findall(r"Video: (\w+)[^,]*, (\w+)", said.partition("Stream mapping")[0])
    return list(zip(stored, map(Path.read_bytes, outputs), strict=True))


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
    (stored, pixels), (stored_after, pixels_after) = as_stored([source, target], tmp_path)
    assert stored_after == stored and pixels_after == pixels and pixels


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_lossless_codec_that_we_cannot_write_becomes_another(suffix, tmp_path):
    source = make(tmp_path / f"in.{suffix}", PICTURE, options="-c:v utvideo -pix_fmt yuv422p")
    target = run("copy", source, tmp_path / "out.mkv")
    assert raw_frames(target, "yuv422p") == raw_frames(source, "yuv422p")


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
    whole = raw_frames(source, "yuv444p10le")
    assert raw_frames(target, "yuv444p10le") == whole[len(whole) // 2 :]


@pytest.mark.long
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
    (before, bytes_before), (after, bytes_after) = map(track_and_size, (source, target))
    assert (after["codec_name"], after["pix_fmt"]) == (before["codec_name"], before["pix_fmt"])
    assert bytes_after > 0.9 * bytes_before
    assert psnr(frames(source, "gray"), frames(target, "gray")) > 36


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
    blue = np.frombuffer(raw_frames(target, "yuv420p"), np.uint8)[512:640].reshape(8, 16)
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


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["ts", "flv", "avi", "h264", "mpg", "gif", "mkv"])
def test_start_finds_its_frame_however_the_format_seeks(suffix, tmp_path):
    options = "" if suffix == "gif" else "-c:v libx264 -g 100 -sc_threshold 0 -bf 0"
    counter = "color=s=32x32:r=10:d=14,geq=lum=20+1.5*N:cb=128:cr=128"
    source = make(tmp_path / f"in.{suffix}", counter, options=options)
    whole = frames(source)
    for start in (0.5, 7, 11):
        seen = frames(run("copy", source, tmp_path / f"{start}.y4m", start=start))
        expected = whole[round(10 * start) :]
        assert len(seen) == len(expected) and abs(seen.mean() - expected.mean()) < 3, start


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


@pytest.mark.parametrize(("start", "times"), [(1, [0, 1, 3]), (5, [0])])
def test_a_part_begins_with_the_slide_that_is_on_screen(start, times, tmp_path):
    source = make(tmp_path / "in.mp4", "testsrc2=s=96x64:r=0.5:d=6", "sine=d=6")
    target = run("copy", source, tmp_path / "out.mp4", start=start)
    assert np.allclose(stamps(target), times)
    assert psnr(frames(source)[start // 2], frames(target)[0]) > 35


def test_duration_leaves_out_the_frame_at_its_end(tmp_path):
    source = make(tmp_path / "in.mp4", "testsrc2=s=96x64:r=25:d=1")
    assert len(frames(run("copy", source, tmp_path / "out.mp4", seconds=0.4))) == 10


class Smoothing(hopline.HostNode):
    def process(self, chunk):
        return sum(np.roll(chunk, step, 2) // 4 for step in range(4))


class Denoising(Smoothing, RemovesPictureNoise):
    """The same, but it tells the run."""


@pytest.mark.long
def test_denoised_frames_get_a_quicker_encoder_that_is_as_faithful(tmp_path):
    def written(node, source, name):
        build = hopline.GraphBuilder()
        build.add("video_out", build.add(node, build.add("video_in", colour="native")))
        return run(build.build(), source, tmp_path / name)

    def is_quick(path):
        return b" cabac=0 " in path.read_bytes()  # x264 writes its settings into the stream

    noisy = "color=gray:s=256x128:d=2,geq=lum='128+60*sin(X/9+N/5)*cos(Y/7)':cb=128:cr=128,noise=alls=12:allf=t"
    source = make(tmp_path / "in.mp4", noisy, options="-crf 18")
    exact = frames(written(Smoothing, source, "exact.y4m"), "gray")
    usual, quick = written(Smoothing, source, "usual.mp4"), written(Denoising, source, "quick.mp4")
    assert is_quick(quick) and not is_quick(usual)
    assert psnr(exact, frames(quick, "gray")) > psnr(exact, frames(usual, "gray")) - 0.1
    assert quick.stat().st_size > 0.9 * source.stat().st_size
    few_bits = make(tmp_path / "small.mp4", noisy, options="-crf 35")
    assert not is_quick(written(Denoising, few_bits, "careful.mp4"))
    shipped = hopline.load("video-denoise-fast").definition.nodes.values()
    assert any(isinstance(each.node, RemovesPictureNoise) for each in shipped)
