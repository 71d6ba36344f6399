"""The `blur` graph as it streams. tests/models/test_background.py tests how it looks."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import parser, save
from PIL import Image

import hopline
from hopline.graph.spec import Spec
from hopline.nodes.video import segmenter
from hopline.testing import check
from hopline.tools import scoring
from hopline.tools.commands.options import load_graph
from hopline.tools.scoring import masks

from support import video
from support.graphs import load
from support.programs import DATA, ffmpeg, needs_data
from support.rooms import detail, disc, in_front, wall
from support.segmenter import made_up_segmenter, published_segmenter

SIZE = (98, 54)  # neither side divides by four
FRAME = in_front(disc(*SIZE), wall(*SIZE, letter_share=0.2))
INSIDE, OUTSIDE = disc(*SIZE, radius=0.2) == 1, disc(*SIZE, radius=0.42) == 0
PEOPLE = DATA / "video" / "people"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return made_up_segmenter(tmp_path_factory.mktemp("segmenter"))


@pytest.fixture(scope="module")
def graph(model):
    return hopline.load("blur", model=model)


def shown_of_the_room(frame):
    return detail(frame)[OUTSIDE].mean() / detail(FRAME)[OUTSIDE].mean()


def test_it_streams_as_it_runs_offline(graph):
    assert "within" in check(graph, rate=30, size=SIZE)["offline"]


def test_the_room_is_hidden_from_the_first_frame_and_strength_is_live(graph):
    with graph.open(30, size=SIZE) as stream:
        (first,) = stream.push(FRAME[None])
        assert shown_of_the_room(first) < 0.1 and np.array_equal(first[INSIDE], FRAME[INSIDE])
        later = {}
        for strength in (2, 0.4, 0):
            stream.set("strength", strength)
            later[strength] = stream.push(np.stack([FRAME] * 3))[-1]
        with pytest.raises(hopline.HoplineError, match="strength"):
            stream.set("strength", -1)
    spreads = [x[OUTSIDE].std(0).mean() for x in (later[2], first, later[0.4], later[0])]
    assert spreads == sorted(set(spreads)) and np.array_equal(later[0], FRAME)


def test_saved_state_goes_on_exactly(graph):
    frames = np.stack([in_front(disc(*SIZE, 0.4 + 0.004 * x), wall(*SIZE)) for x in range(6)])
    with graph.open(30, size=SIZE) as first, graph.open(30, size=SIZE) as second:
        first.push(frames[:3])
        second.load_state(first.save_state())
        assert np.array_equal(first.push(frames[3:]), second.push(frames[3:]))


def test_a_segmenter_that_gives_nan_or_fails_never_shows_the_room(graph, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    with graph.open(30, size=SIZE) as stream:
        stream.push(np.stack([FRAME] * 2))
        monkeypatch.setattr(
            segmenter._Segmenter, "__call__", lambda *_: np.full((1, 36, 64), np.nan, "f")
        )
        with pytest.warns(hopline.HoplineWarning, match="'person' gave NaN"):
            (made,) = stream.push(wall(*SIZE)[None])
        assert detail(made).max() < 0.1 * detail(wall(*SIZE)).max()
        monkeypatch.setattr(segmenter._Segmenter, "__call__", fail)
        with pytest.raises(hopline.RunError, match=r"'person' failed.*out of memory"):
            stream.push(FRAME[None])


def test_a_picture_replaces_the_room_in_a_file_of_planes(model, tmp_path):
    # Its middle fills the frame, and has two colours.
    scenery = np.zeros((20, 200, 3), np.uint8)
    scenery[:, 70:100], scenery[:, 100:130] = (30, 60, 220), (240, 200, 40)
    Image.fromarray(scenery).save(tmp_path / "office.png")
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    three_frames = ("-loop", 1, "-i", tmp_path / "frame.png", "-frames:v", 3)
    ffmpeg(*three_frames, "-pix_fmt", "yuv420p", tmp_path / "in.y4m")
    graph = hopline.load("blur", model=model, replace=str(tmp_path / "office.png"))
    made = video.frames(video.run(graph, tmp_path / "in.y4m", tmp_path / "out.y4m"))
    assert [plan.inputs["input"].in_planes for plan in graph._plans.values()][-1]
    assert abs(made - video.frames(tmp_path / "in.y4m"))[:, INSIDE].max() <= 1
    assert abs(made[:, :, :24] - (30, 60, 220)).max() <= 3
    assert abs(made[:, :, -24:] - (240, 200, 40)).max() <= 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_no_picture_or_place_goes_round_the_graph(suffix, graph, tmp_path):
    room, notes, source = tmp_path / "room.png", tmp_path / "notes", tmp_path / f"in{suffix}"
    Image.fromarray(FRAME).save(room)
    notes.write_text("anything")
    # In RGB and at this rate, the file takes the plan that the other tests have made.
    options = "-map 0 -map 0 -c:v libx264rgb -metadata title=Talk"
    options += " -metadata location=+48.8577+002.2950/"
    if suffix == ".mp4":
        options += " -map 0 -c:v:2 png -disposition:v:2 attached_pic"
    else:
        options += " -metadata coverart=AAAA"
        attached = {"image/png": room, "application/octet-stream": notes, "font/ttf": notes}
        for number, (mime, path) in enumerate(attached.items()):
            options += f" -attach {path} -metadata:s:t:{number} mimetype={mime}"
    ffmpeg("-r", 30, "-i", room, *options.split(), source)

    def contents(path):
        tags = {key.lower() for key in video.ffprobe(path, "-show_format")["format"]["tags"]}
        kinds = [track["codec_type"] for track in video.tracks(path)]
        return (
            kinds.count("video"),
            kinds.count("attachment"),
            tags & {"title", "location", "coverart"},
        )

    pictures, _, tags = contents(source)
    assert pictures == 3 and "location" in tags
    target = tmp_path / f"out{suffix}"
    with pytest.raises(hopline.HoplineError, match=r"(?s)show the room.*allow_loss='tracks'"):
        video.run(graph, source, target)
    assert not target.exists()
    video.run(graph, source, target, allow=["tracks"])
    assert contents(target) == (1, suffix == ".mkv", {"title"})


def test_transparency_is_refused_and_a_graph_inside_latest_hides_the_room_too(
    graph, model, tmp_path
):
    Image.fromarray(np.dstack([FRAME, FRAME[..., 0]])).save(tmp_path / "room.png")
    ffmpeg("-r", 30, "-i", tmp_path / "room.png", "-c", "ffv1", tmp_path / "in.mkv")
    with pytest.raises(hopline.HoplineError, match="transparency cannot follow node 'background'"):
        video.run(graph, tmp_path / "in.mkv", tmp_path / "out.mkv")
    for inner, hides in ((f"blur, settings: {{model: {model}}}", True), ("copy", False)):
        nodes = f"input: {{type: video_in}}\nslow: {{type: latest, rate: 30, path: {inner}}}\n"
        plan = load(tmp_path, nodes + "output: {type: video_out}").plan_for(
            {"input": Spec.video(30, *SIZE)}
        )
        assert plan.nodes["slow"].hides_room == hides


def test_a_users_own_model_can_give_the_mask_and_a_colour_can_replace_the_room(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
    redness (float[1, 3, 54, 98] picture) => (float[1, 1, 54, 98] matte)
    <float[1, 3, 1, 1] weights = {80, -40, -40}, float[1] bias = {-12}> {
        logits = Conv(picture, weights, bias)
        matte = Sigmoid(logits)
    }"""
    save(parser.parse_model(text), tmp_path / "matting.onnx")
    nodes = """
    input: {type: video_in}
    matte: {type: onnx, path: matting.onnx}
    room: {type: background, from: [input, matte], refine: false}
    output: {type: video_out}"""
    path = load(tmp_path, nodes).definition.path
    (made,) = load_graph(str(path), ["room.replace=#204060"]).process(FRAME[None], 30)
    assert (made[OUTSIDE] == (0x20, 0x40, 0x60)).all() and np.array_equal(
        made[INSIDE], FRAME[INSIDE]
    )


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("late: {type: latest, path: copy, rate: 30}", "'late' repeats older ones"),
        ("few: {type: frame_rate, rate: 10}\nmany: {type: frame_rate, rate: 30}", "'many' repeats"),
        ("late: {type: delay, steps: 2}", "'late' repeats older ones"),
        ("few: {type: frame_rate, rate: 10}", "a mask for every frame"),
    ],
)
def test_a_mask_from_an_older_frame_is_refused(between, message, model, tmp_path):
    nodes = (
        f"input: {{type: video_in}}\n{between}\nperson: {{type: person_mask, model: {model}}}\n"
        "room: {type: background, from: [input, person]}\noutput: {type: video_out}"
    )
    with pytest.raises(hopline.HoplineError, match=message):
        load(tmp_path, nodes).plan(30, size=SIZE)


def test_without_a_model_it_says_where_to_get_one_and_then_finds_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_MODELS", str(tmp_path))
    with pytest.raises(hopline.HoplineError, match=r"https://storage\.googleapis\.com/") as caught:
        hopline.load("blur").plan(30, size=SIZE)
    (place,) = (line.strip() for line in str(caught.value).splitlines() if str(tmp_path) in line)
    model.parent.joinpath(place).write_bytes(model.read_bytes())
    assert shown_of_the_room(hopline.load("blur").process(FRAME[None], 30)[0]) < 0.1
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(hopline.HoplineError, match="`blur` extra"):
        hopline.load("blur").plan(30, size=SIZE)


def test_litert_says_nothing_and_other_messages_get_through(model, capfd):
    """LiteRT gives its notice once in a process, so this needs a new one."""
    script = "import pathlib, sys; from hopline.nodes.video.segmenter import _Segmenter\n"
    script += "_Segmenter(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, model], check=True)
    with segmenter._without_info_lines():
        os.write(2, b"INFO: a notice\nERROR: a fault\n")
    assert capfd.readouterr().err == "ERROR: a fault\n"


def test_wrong_files_are_explained(model, tmp_path):
    def refused(message, **settings):
        with pytest.raises(hopline.HoplineError, match=message):
            hopline.load("blur", **{"model": model} | settings).plan(30, size=SIZE)

    refused("there is no file", model=tmp_path / "absent.tflite")
    for content in (b"", b"<html>Not found</html>", model.read_bytes()[:200]):
        (tmp_path / "bad").write_bytes(content)
        refused("is not a selfie segmenter", model=tmp_path / "bad")
    refused(r"gives float32 \[1, 36, 64, 6\]", model=made_up_segmenter(tmp_path, classes=6))
    refused(r"not in 0\.\.1", model=made_up_segmenter(tmp_path, squashed=False))
    refused("cannot read the picture", replace=str(model))
    refused("no such file or colour", replace="gren")


@pytest.mark.long
def test_eval_scores_the_mask_beside_the_segmenters(graph, tmp_path):
    noise = np.random.default_rng(0).normal(0, 4, (12, *FRAME.shape))
    raw = (FRAME + noise).clip(0, 255).astype(np.uint8).tobytes()
    as_raw = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*SIZE))
    ffmpeg(*as_raw, "-i", "-", "-c", "ffv1", tmp_path / "a.mkv", input=raw)
    (case,) = scoring.cases(graph, tmp_path)
    assert case.scores["output"]["flicker"] < 0.5 * case.scores["segmenter"]["flicker"]


@pytest.mark.long
@pytest.mark.parametrize("name", segmenter.FILE_NAMES)
def test_the_published_segmenters_find_nobody_in_an_empty_room(name):
    room = wall(*SIZE, letter_share=0.2)
    (made,) = hopline.load("blur", model=published_segmenter(name)).process(room[None], 30)
    assert detail(made).max() < 0.1 * detail(room).max()


@pytest.mark.long
@needs_data
def test_on_real_webcams_it_flickers_half_as_much_and_lags_by_under_a_frame():
    graph = hopline.load("blur", model=published_segmenter())
    cases = list(masks.cases(graph, PEOPLE, "native"))
    assert len(cases) == 2
    means = scoring.means(cases)
    assert means["output"]["still_change"] < 0.5 * means["segmenter"]["still_change"]
    for case in cases:
        ours, theirs = case.scores["output"], case.scores["segmenter"]
        assert ours["flicker"] < 0.5 * theirs["flicker"] and abs(ours["lag"]) < 1
        given, made = case.samples["input"], case.samples["output"]
        person, room = np.s_[-200:, 600:680], np.s_[:300, 200:400]
        assert (made == given)[person].mean() > 0.99
        assert detail(made[room]).mean() < 0.2 * detail(given[room]).mean()
