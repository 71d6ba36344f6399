"""Transparency goes round a graph and follows its pictures, or the run is refused."""

import numpy as np
import pytest

import hopline

from support.video import make, picture_of, raw_frames, run, through

PICTURE = "testsrc2=s=96x64:r=25:d=0.4"
HALF_CLEAR = f"{PICTURE},format=rgba,geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='255*gte(X,32+2*N)'"


def alpha(path):
    track = picture_of(path)
    decoder = ("-c:v", "libvpx-vp9") if track["codec_name"] == "vp9" else ()
    pixels = np.frombuffer(raw_frames(path, "rgba", *decoder), np.uint8)
    return pixels.reshape(-1, track["height"], track["width"], 4)[..., 3].astype(int)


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
    kept = alpha(target)
    assert abs(kept - alpha(source)).mean() < 1 and kept.std() > 100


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
