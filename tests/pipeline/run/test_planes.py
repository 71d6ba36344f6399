"""Frames stay in 4:2:0 where a graph allows it, and nothing is lost where it does not."""

import numpy as np
import pytest
import torch

import hopline
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.graph import planes
from hopline.graph.spec import Spec
from hopline.media.pixels import Converter
from hopline.plan.offline import offline_graph
from hopline.run.files import run_files
from hopline.run.taps import TapTarget

from support.programs import ffmpeg
from support.video import ffprobe, frames, make, psnr, through, tracks

PICTURE = "testsrc2=s=100x62:r=25:d=0.2"  # its chroma has an odd count of rows
NODES = """
import hopline
from hopline.graph import planes

class Whole(hopline.HostNode):
    takes_deep_video = True
    def process(self, chunk):
        assert len(chunk) == 3
        return chunk

class Trail(hopline.TensorNode):
    def takes_planes(self, inputs):
        return True
    def output_specs(self, inputs):
        return inputs["in"]
    def build(self, inputs):
        import torch.nn.functional as F
        def trail(frames):
            luma, chroma = planes.split(frames, inputs["in"])
            before = F.pad(luma, (1, 0))[..., :-1]
            return planes.joined(0.7 * luma + 0.3 * before, chroma.flip(0), inputs["in"])
        return trail
"""


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("planes") / "clip.mkv"
    return make(path, PICTURE, options="-c:v ffv1 -pix_fmt yuv420p")


def graph_of(folder, nodes="", colour="native"):
    (folder / "nodes.py").write_text(NODES)
    return through(folder, nodes, colour)


def in_planes(graph, source, target, **options):
    report = run_files(graph, {"input": str(source)}, {"output": str(target)}, **options)
    return report["video"]["in_planes"]


def stored(path):
    """The bytes of all frames, upright."""
    return np.frombuffer(
        ffmpeg("-i", path, "-fps_mode", "passthrough", "-f", "rawvideo", "-"), "u1"
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("-pix_fmt yuv420p -colorspace bt709 -chroma_sample_location topleft", True),
        ("-pix_fmt yuv420p -colorspace smpte240m -color_range pc", True),
        ("-pix_fmt yuva420p", True),
        ("-pix_fmt yuv420p -s 99x61", False),
        ("-pix_fmt yuv422p", False),
        ("-pix_fmt yuv444p", False),
        ("-pix_fmt yuv420p10le", False),
        ("-pix_fmt bgr0", False),
    ],
)
def test_planes_are_used_only_where_they_lose_nothing(options, wanted, tmp_path):
    source = make(tmp_path / "in.mkv", PICTURE, options=f"-c:v ffv1 {options}")
    graph = graph_of(tmp_path, "all: {type: side_by_side, from: [input]}")
    assert in_planes(graph, source, tmp_path / "out.mkv") == wanted
    entries = "frame=pts_time,pix_fmt,color_space,color_range,chroma_location"
    before, after = (ffprobe(x, "-show_entries", entries) for x in (source, tmp_path / "out.mkv"))
    for given, made in zip(before["frames"], after["frames"], strict=True):
        assert given.items() <= made.items()
    assert np.array_equal(stored(source), stored(tmp_path / "out.mkv"))


@pytest.mark.parametrize(
    ("colour", "nodes", "wanted"),
    [
        ("auto", "a: {type: resize, scale: 2}", True),
        ("rgb", "a: {type: resize, scale: 2}", False),
        ("native", "a: {type: 'nodes.py:Whole'}", False),
        ("native", "a: {type: resize, width: 51}\nb: {type: resize, like: input}", False),
        ("native", "a: {type: crop, width: 8, height: 8, x: 3}", False),
    ],
)
def test_every_node_must_agree(colour, nodes, wanted, clip, tmp_path):
    assert in_planes(graph_of(tmp_path, nodes, colour), clip, tmp_path / "out.mkv") == wanted


@pytest.mark.parametrize(
    ("nodes", "least_psnr"),
    [
        (
            "a: {type: crop, width: 30, height: 18}\nb: {type: side_by_side, from: [a, input]}\n"
            "c: {type: side_by_side, from: [b, a], vertical: true}\nd: {type: frame_rate, rate: 15}",
            None,
        ),
        ("a: {type: 'nodes.py:Trail'}", None),
        ("a: {type: text, text: '{frame}', size: 14}", 35),
        ("a: {type: resize, width: 150, height: 80}", 33),
    ],
    ids=["moving", "tensor", "text", "resize"],
)
def test_both_forms_give_the_same_picture(nodes, least_psnr, clip, tmp_path):
    first, second = tmp_path / "planes.mkv", tmp_path / "whole.mkv"
    assert in_planes(graph_of(tmp_path, nodes), clip, first)
    whole = graph_of(tmp_path, f"{nodes}\nlast: {{type: 'nodes.py:Whole'}}")
    assert not in_planes(whole, clip, second)
    if least_psnr:
        assert psnr(stored(first), stored(second)) > least_psnr
    else:
        assert np.array_equal(stored(first), stored(second))


def test_a_tensor_node_in_planes_streams_as_it_runs_offline(tmp_path):
    spec = Spec.video(25, 100, 62, "bt601").as_planes()
    plan = graph_of(tmp_path, "a: {type: 'nodes.py:Trail'}").plan_for({"input": spec})
    given = np.random.default_rng(0).integers(256, size=(*spec.shape, 4), dtype=np.uint8)
    with Feed(Engine(plan)) as feed:
        made = [feed.push({"input": x})["output"] for x in np.split(given, [1], -1)]
    (wanted,) = offline_graph(plan, {"input": given})
    assert abs(np.concatenate(made, -1).astype(int) - wanted).max() <= 1


def test_a_turned_clip_comes_out_upright_in_planes(tmp_path):
    flat = make(tmp_path / "flat.mp4", PICTURE, options="-pix_fmt yuv420p")
    ffmpeg(
        "-i", flat, "-c", "copy", "-metadata:s:v", "rotate=90", turned := tmp_path / "turned.mp4"
    )
    if "side_data_list" not in tracks(turned)[0]:  # later versions of FFmpeg spell it so
        ffmpeg("-y", "-display_rotation", 90, "-i", flat, "-c", "copy", turned)
    target = tmp_path / "out.y4m"
    assert in_planes(graph_of(tmp_path), turned, target)
    assert tracks(target)[0]["width"] == 62 and np.array_equal(stored(turned), stored(target))


@pytest.mark.parametrize("colour", ["auto", "native"])
def test_arrays_have_three_whole_planes_and_a_tap_changes_nothing(colour, clip, tmp_path):
    graph, tap = graph_of(tmp_path, colour=colour), TapTarget("input", str(tmp_path / "tap.npy"))
    assert not in_planes(graph, clip, tmp_path / "out.npy")
    assert in_planes(graph, clip, tmp_path / "out.mkv", taps=[tap])
    written, tapped = np.load(tmp_path / "out.npy"), np.load(tap.file)
    assert written.shape == tapped.shape == (3, 62, 100, 5)
    assert abs(written.astype(int) - tapped).mean() < (3 if colour == "auto" else 1e-9)
    if colour == "auto":
        assert abs(frames(clip) - written.transpose(3, 1, 2, 0)).max() <= 2


def test_a_node_that_has_not_asked_for_planes_never_gets_them(tmp_path):
    spec = Spec.video(25, 8, 8, "bt601").as_planes()
    with pytest.raises(hopline.HoplineError, match="does not take video in planes"):
        graph_of(tmp_path, "a: {type: 'nodes.py:Whole'}").plan_for({"input": spec})


def test_split_gives_ffmpegs_planes_as_views(clip):
    spec = Spec.video(25, 100, 62, "bt601").as_planes()
    chunk = planes.empty(spec, 5)
    np.moveaxis(chunk, -1, 0).reshape(5, -1)[:] = stored(clip).reshape(5, -1)
    luma, chroma = planes.split(chunk, spec)
    red = ffmpeg("-i", clip, "-vf", "extractplanes=v", "-f", "rawvideo", "-")
    assert np.moveaxis(chroma[1], -1, 0).tobytes() == red and np.shares_memory(chroma, chunk)
    assert np.array_equal(planes.joined(luma, chroma, spec), chunk)
    assert np.array_equal(planes.joined(*planes.split(torch.tensor(chunk), spec), spec), chunk)
    assert psnr(frames(clip)[0], Converter().as_rgb(chunk[..., 0], spec)) > 25
