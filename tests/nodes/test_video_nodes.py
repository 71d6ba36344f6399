import itertools
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import parser, save
from PIL import Image

import hopline
from hopline.engine.engine import Engine
from hopline.graph.registry import load_object
from hopline.nodes.video import timing
from hopline.testing import check

from support.graphs import graph_file, load
from support.streams import Net, assert_streams, every_backend
from support.video import psnr, scene


def video_graph(folder, nodes, out="video_out", **options):
    return load(
        folder,
        f"input: {{type: video_in}}\n{textwrap.dedent(nodes).strip()}\noutput: {{type: {out}}}",
        **options,
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "a: {type: resize, scale: 1.5}\nb: {type: crop, width: 20, height: 10}\nc: {type: colour, to: bt709}",
        "a: {type: frame_rate, rate: 12.5}\nb: {type: text, text: 'frame {frame} at {time}'}",
        "a: {type: frame_rate, rate: 59.94}",
        "flow: {type: optical_flow, levels: 1}\nlate: {type: delay, steps: 1, from: input}\nmoved: {type: warp, from: [late, flow]}\nboth: {type: side_by_side, from: [moved, input]}",
        "slow: {type: latest, path: upscale, rate: 10}",
    ],
    ids=["geometry", "slower", "faster", "motion", "latest"],
)
def test_each_node_streams_as_it_runs_offline(nodes, tmp_path):
    assert "within" in check(video_graph(tmp_path, nodes), rate=30, size=(34, 22))["offline"]


def test_resize_agrees_with_pillow_and_keeps_the_shape(tmp_path):
    x = scene(2)
    y = video_graph(tmp_path, "a: {type: resize, width: 96, method: lanczos}").process(x, 30)
    assert psnr(np.asarray(Image.fromarray(x[1]).resize((96, 72), Image.LANCZOS)), y[1]) > 45


def test_crop_and_side_by_side_move_pixels_exactly(tmp_path):
    nodes = "part: {type: crop, width: 10, height: 8, x: 3, y: 5}\nboth: {type: side_by_side, from: [input, part]}"
    x = scene(3)
    y = video_graph(tmp_path, nodes).process(x, 30)
    assert np.array_equal(y[:, :, :64], x) and np.array_equal(y[:, 20:28, 64:], x[:, 5:13, 3:13])
    assert not y[:, :20, 64:].any()


@pytest.mark.parametrize(
    ("colour", "red"),
    [("bt601", (81, 90, 240)), ("bt709", (63, 102, 240)), ("bt709-full", (54, 99, 255))],
)
def test_colour_gives_the_standards_values(colour, red, tmp_path):
    x = np.full((1, 8, 8, 3), (255, 0, 0), np.uint8)
    y = video_graph(tmp_path, f"a: {{type: colour, to: {colour}}}").process(x, 30)
    assert abs(y[0, 4, 4].astype(int) - red).max() <= 1


def test_frame_rate_takes_the_newest_frame_at_each_tick(tmp_path):
    x = np.arange(6, dtype=np.uint8).repeat(3).reshape(6, 1, 1, 3)
    for rate, wanted in ((20, [0, 1, 3, 4]), (45, [0, 0, 1, 2, 2, 3, 4, 4, 5])):
        assert (
            video_graph(tmp_path, f"a: {{type: frame_rate, rate: {rate}}}")
            .process(x, 30)[:, 0, 0, 0]
            .tolist()
            == wanted
        )


def test_text_changes_only_its_corner_and_fills_in_its_fields(tmp_path):
    x = np.full((2, 100, 200, 3), 100, np.uint8)
    counted, plain = (
        video_graph(
            tmp_path, f"a: {{type: text, text: '{words}', at: bottom-right, size: 20}}"
        ).process(x, 30)
        for words in ("{frame}", "1")
    )
    assert np.array_equal(counted[1], plain[1]) and not np.array_equal(counted[0], plain[0])
    assert (counted[:, :50] == 100).all() and (counted[:, :, :150] == 100).all()
    assert counted.max() > 240 and counted.min() == 40


@pytest.mark.long
def test_optical_flow_finds_a_pan_and_warp_undoes_it(tmp_path):
    x = scene(3, 96, 64, speed=5)
    flow = video_graph(tmp_path, "a: {type: optical_flow}", "features_out").process(x, 30)
    assert not flow[..., 0].any() and np.allclose(
        np.median(flow[..., 2], (1, 2)), (5, 0), atol=0.25
    )
    nodes = "flow: {type: optical_flow}\nlate: {type: delay, steps: 1, from: input}\nmoved: {type: warp, from: [late, flow]}"
    assert (
        psnr(x[2, :, :80], video_graph(tmp_path, nodes).process(x, 30)[2, :, :80])
        > psnr(x[2], x[1]) + 10
    )


@every_backend
@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("nearest", "border", False),
        ("bilinear", "reflection", False),
    ],
)
def test_grid_sample_streams(mode, padding, corners, backend):
    def warped(x):
        return F.grid_sample(x, x[:, :2, 1:].permute(0, 2, 3, 1), mode, padding, corners)

    assert_streams(Net(warped), torch.randn(9, 3, 5, 7), backend, axis=0)


def test_latest_holds_a_slow_result_and_tells_its_age(tmp_path):
    graph_file(
        tmp_path,
        "input: {type: video_in}\nsmall: {type: crop, width: 2, height: 2}\noutput: {type: video_out}",
        "inner.yaml",
    )
    graph = load(
        tmp_path,
        "input: {type: video_in}\nslow: {type: latest, path: inner.yaml}\nheld: {type: video_out}\nage: {type: features_out, from: slow.age}",
    )
    x = np.arange(12, dtype=np.uint8).repeat(48).reshape(12, 4, 4, 3)
    with graph.open(10, size=(4, 4)) as first, graph.open(10, size=(4, 4)) as second:
        head = first.push(x[:7])
        second.load_state(first.save_state())
        tail = second.push(x[7:])
    assert [*head["held"][:, 0, 0, 0], *tail["held"][:, 0, 0, 0]] == [0] * 5 + [5] * 5 + [10] * 2
    np.testing.assert_allclose(np.append(head["age"], tail["age"]), np.arange(12) % 5 / 10)


NETWORKS = """
import torch
def picture():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 12, 3, padding=1), torch.nn.PixelShuffle(2), torch.nn.Sigmoid())
def film():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv3d(3, 3, 3, padding=1), torch.nn.Sigmoid())
def classifier():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


@pytest.mark.parametrize("name", ["picture", "film", "classifier"])
def test_your_own_model_runs_on_frames(name, tmp_path):
    (tmp_path / "nets.py").write_text(NETWORKS)
    options = {"picture": "", "film": ", layout: BCTHW", "classifier": ", out_layout: BC"}[name]
    out = "features_out" if name == "classifier" else "video_out"
    graph, x = (
        video_graph(tmp_path, f"a: {{type: torch, module: 'nets.py:{name}'{options}}}", out),
        scene(5, 20, 16),
    )
    with graph.open(30, size=(20, 16)) as stream:
        parts = [stream.push(x[a:b]) for a, b in itertools.pairwise([0, 1, 1, 4, 5])] + [
            stream.flush()
        ]
    model, given = (
        load_object(f"nets.py:{name}", tmp_path)(),
        torch.tensor(x).permute(0, 3, 1, 2) / 255,
    )
    wanted = (
        model(given.transpose(0, 1)).transpose(0, 1) if name == "film" else model(given)
    ).detach()
    if name == "classifier":
        np.testing.assert_allclose(np.concatenate(parts, -1), wanted.T, atol=1e-5)
    else:
        assert abs(np.concatenate(parts) - 255 * wanted.permute(0, 2, 3, 1).numpy()).max() < 0.51


@pytest.mark.parametrize("axes", ["1,3,H,W", "1,H,W,3"])
def test_an_onnx_model_runs_on_frames_with_its_state(axes, tmp_path):
    text = f'<ir_version: 9, opset_import: ["": 18]> g (float[{axes}] x, float[1] n) => (float[{axes}] y, float[1] next_n) <float[1] d = {{0.2}}> {{ y = Sub(x, n) next_n = Add(n, d) }}'
    save(parser.parse_model(text), tmp_path / "fade.onnx")
    x = scene(3, 20, 16)
    y = video_graph(tmp_path, "a: {type: onnx, path: fade.onnx}").process(x, 30)
    assert np.array_equal(y, (x - 51 * np.arange(3).reshape(3, 1, 1, 1)).clip(0))


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a: {type: crop, width: 99, height: 4}", "outside the 64×48 frame"),
        ("a: {type: resize}", "give `width` or `height`"),
        ("a: {type: resize, width: 8000}\nb: {type: upscale}", "Keep each side from 1 to 8192"),
        (
            "a: {type: colour, to: bt709}\nb: {type: torch, module: 'torch.nn:Tanh'}",
            "type: colour, to: rgb",
        ),
        (
            "a: {type: frame_rate, rate: 10}\nb: {type: side_by_side, from: [input, a]}",
            "type: frame_rate, rate: 30",
        ),
        ("a: {type: stft}", "needs audio"),
        ("a: {type: resample, rate: 16000}", "needs audio"),
        ("a: {type: upscale, model: denoise}", "holds a flow model"),
    ],
)
def test_mistakes_are_named_with_their_fix(nodes, words, tmp_path):
    with pytest.raises(hopline.HoplineError, match=words):
        video_graph(tmp_path, nodes).plan(30, size=(64, 48))


def test_frames_in_another_form_are_refused():
    with hopline.load("copy").open(30, size=(8, 6)) as stream:
        assert stream.push(np.ones((6, 8, 3), np.uint8)).shape == (1, 6, 8, 3)
        for wrong in (np.ones((1, 6, 8, 3), "f"), np.ones((1, 3, 6, 8), np.uint8)):
            with pytest.raises(hopline.HoplineError, match=r"uint8 RGB of \(n, 6, 8, 3\)"):
                stream.push(wrong)


def test_the_earlier_of_sound_and_picture_is_delayed(tmp_path):
    nodes = "sound: {type: audio_in}\nheard: {type: audio_out}\npicture: {type: video_in}\nsmooth: {type: torch, module: 'nets.py:film', layout: BCTHW}\nseen: {type: video_out}"
    (tmp_path / "nets.py").write_text(NETWORKS)
    graph, rates = load(tmp_path, nodes), {"sound": 8000, "picture": 25}
    assert graph.plan(rates, size=(8, 8))["held_ms"] == {"heard": 80, "seen": 0}
    with graph.open(rates, size=(8, 8), constant=True) as stream:
        made = stream.push({"sound": np.ones(1600, "f"), "picture": scene(5, 8, 8)})
    assert made["heard"].argmax() / 8000 == made["seen"].any((1, 2, 3)).argmax() / 25 == 0.08


def test_latest_refuses_a_graph_that_changes_the_rate_each_time_it_is_planned(tmp_path):
    ends = "input: {type: video_in}\n%s\noutput: {type: video_out}"
    graph_file(tmp_path, ends % "few: {type: frame_rate, rate: 1}", "inner.yaml")
    graph = load(tmp_path, ends % "slow: {type: latest, path: inner.yaml}")
    for _ in range(2):
        with pytest.raises(hopline.HoplineError, match="changes the rate"):
            graph.plan(30, size=(8, 8))


def test_latest_refuses_graphs_that_run_each_other(tmp_path):
    ends = "input: {type: video_in}\nslow: {type: latest, path: %s}\noutput: {type: video_out}"
    graph_file(tmp_path, ends % "graph.yaml", "inner.yaml")
    with pytest.raises(hopline.HoplineError, match=r"inner\.yaml runs itself\.\nRemove"):
        load(tmp_path, ends % "inner.yaml").plan(30, size=(8, 8))


@pytest.mark.parametrize("colour", ["bt709", "bt601-full"])
def test_delayed_video_begins_black_in_any_colour(colour, tmp_path):
    nodes = f"a: {{type: colour, to: {colour}}}\nb: {{type: delay, steps: 2}}\nc: {{type: colour, to: rgb}}"
    y = video_graph(tmp_path, nodes).process(x := scene(5, 8, 6), 30)
    assert not y[:2].any() and psnr(x[:3], y[2:]) > 40


def test_latest_runs_its_graph_on_the_backend_that_was_asked_for(tmp_path, monkeypatch):
    inner = "input: {type: video_in}\nlate: {type: delay, steps: 1}\noutput: {type: video_out}"
    graph_file(tmp_path, inner, "inner.yaml")
    backends = []
    monkeypatch.setattr(
        timing, "Engine", lambda plan, **rest: backends.append(plan.backend) or Engine(plan, **rest)
    )
    video_graph(tmp_path, "slow: {type: latest, path: inner.yaml}").process(
        scene(2, 8, 6), 30, backend="torch"
    )
    assert set(backends) == {"torch"}
