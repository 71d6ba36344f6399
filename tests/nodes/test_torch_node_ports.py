"""The torch node with models of several inputs and results."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import hopline

from support.graphs import graph_file, load, noise, streamed
from support.streams import Net, assert_close, random_cuts


def built(model, *ports, **settings):
    """A graph with an output for each of the model's ports. An empty name is its bare one."""
    build = hopline.GraphBuilder()
    node = build.add(model, build.add("audio_in"), **settings)
    for port in ports:
        name = port.replace(".", "_") or "bare"
        build.add("audio_out", node.port(port) if port else node, name=f"to_{name}")
    return build.build()


class Named(NamedTuple):
    wave: torch.Tensor
    more: dict


def test_each_result_is_a_port_and_an_unread_one_cannot_block():
    def model(x):
        return Named(2 * x, {"whole": x / x.std(), "none": None, "flat": 3 * x[:, 0]})

    ports, x = ("", "wave", "more.flat", "1.2"), noise(2, 500)
    found = built(Net(model), *ports, out_layout={"more.flat": "BT"}).process(x, 8000)
    for y, gain in zip(found.values(), (2, 2, 3, 3), strict=True):
        assert_close(y, gain * x)
    with pytest.raises(hopline.NotStreamable, match="whole signal"):
        built(Net(model), "more.whole").check()


def test_output_says_what_the_bare_name_is_and_leaves_the_others():
    graph = built(Net(lambda x: (2 * x, 3 * x[0])), "", "0", output=-1, out_layout=["BCT", "CT"])
    found = graph.process(x := noise(500), 8000)
    assert_close(found["to_bare"], 3 * x)
    assert_close(found["to_0"], 2 * x)


@pytest.mark.parametrize(
    ("ports", "settings"), [(("", "2"), {}), (("low", "high"), {"sources": ["low", "mid", "high"]})]
)
def test_each_source_is_a_port_with_all_its_channels(ports, settings):
    model, x = nn.Conv1d(1, 3, 5, padding=2), noise(2, 500)
    first, last = built(model, *ports, out_layout="BST", **settings).process(x, 8000).values()
    wanted = model(torch.tensor(x)[:, None]).detach()
    assert_close(first, wanted[:, 0])
    assert_close(last, wanted[:, 2])


@pytest.mark.parametrize(
    ("port", "settings", "message"),
    [
        ("masks", {}, "no output 'masks'.\\s+Did you mean 'mask'\\?$"),
        ("parts", {}, "is a list.\\s+Name a part of it, as parts.0"),
        ("mask.1", {}, "call it S in out_layout"),
        ("3", {"out_layout": "BST"}, "no source '3'"),
        ("", {"out_layout": "BST", "sources": ["a", "b"]}, "gives 1 sources, but it names 2"),
        ("", {"sources": ["a"]}, "Add S to out_layout"),
        ("", {"layout": ["BCT", "BCT"]}, r"1 input\(s\), but layout lists 2"),
    ],
)
def test_a_port_that_is_not_there_is_refused(port, settings, message):
    with pytest.raises(hopline.HoplineError, match=message):
        built(Net(lambda x: {"mask": x, "parts": [x, x]}), port, **settings).check()


def test_spectra_go_with_poses_in_layouts_of_their_own():
    def graph(*model):
        build = hopline.GraphBuilder()
        spectra = build.add("stft", build.add("audio_in"), window=64, hop=32)
        if model:
            poses = build.add("pose", spectra)
            settings = {"layout": ["BTC", "BCTF"], "channels": [14, 2], "rate": [None, 8000]}
            spectra = build.add(*model, poses, spectra, out_layout="BCTF", **settings)
        build.add("audio_out", build.add("istft", spectra))
        return build.build()

    model, x = Net(lambda poses, z: z.flip(1) * poses.sum(2)[:, None, :, None]), noise(2, 999)
    wanted = 3 * graph().process(x, 8000)[::-1]  # a pose at rest holds three ones
    assert_close(streamed(graph(model), x, 8000), wanted)


def test_sound_and_pictures_meet_and_give_both():
    def model(sound, frames):
        level = sound.unflatten(-1, (-1, 320)).abs().mean(-1)[..., None, None]
        brightness = frames.mean((2, 3, 4))[:, None].repeat_interleave(320, -1)
        return sound * brightness, frames * level.transpose(1, 2)

    build = hopline.GraphBuilder()
    inputs = build.add("audio_in", name="sound"), build.add("video_in", name="film", colour="rgb")
    layouts = {"layout": ["BCT", "BTCHW"], "out_layout": {1: "BTCHW"}}
    node = build.add(Net(model), *inputs, rate=8000, **layouts)
    build.add("audio_out", node, name="heard")
    build.add("video_out", node.port("1"), name="seen")
    sound = noise(1, 3200, level=0.5)
    film = np.random.default_rng(0).integers(256, size=(10, 6, 8, 3), dtype=np.uint8)
    cuts = zip(*(itertools.pairwise(random_cuts(n, n)) for n in (3200, 10)), strict=True)
    with build.build().open({"sound": 8000, "film": 25}, size={"film": (8, 6)}) as stream:
        parts = [
            stream.push({"sound": sound[:, a:b], "film": film[c:d]}) for (a, b), (c, d) in cuts
        ]
        parts.append(stream.flush())
    heard, seen = model(torch.tensor(sound)[None], torch.tensor(film).movedim(3, 1)[None] / 255)
    assert_close(np.concatenate([part["heard"] for part in parts], -1), heard[0])
    frames = np.concatenate([part["seen"] for part in parts])
    assert abs(frames - 255 * seen[0].movedim(1, 3).numpy()).max() <= 0.51


def test_a_model_is_handed_its_state_for_each_channel():
    lstm, x = nn.LSTM(1, 1, batch_first=True), noise(2, 300)
    graph = built(lstm, "", layout="BTC", state=[[1, 1, 1], [1, 1, 1]])
    wanted = lstm(torch.tensor(x)[..., None])[0][..., 0].detach()
    assert_close(streamed(graph, x, 8000), wanted)


@pytest.mark.long
def test_a_model_whose_blocks_matter_needs_their_length():
    def model(x, last):
        return x - last, x.mean(-1, keepdim=True)

    first, x = torch.ones(1, 1, 1), noise(300)
    with pytest.raises(hopline.HoplineError, match="Set block"):
        built(Net(model), "", state=first).check(8000)
    means = np.append(1, x.reshape(-1, 100).mean(1)[:-1])
    assert_close(
        streamed(built(Net(model), "", state=first, block=100), x, 8000), x - means.repeat(100)
    )


GAIN = """
from torch import nn

class Gain(nn.Module):
    def __init__(self, nTimes=1, by=None):
        super().__init__()
        self.gain = nTimes * sum(by["parts"])
    def forward(self, x):
        return x * self.gain
"""


def test_a_setting_reaches_into_args(tmp_path):
    (tmp_path / "gain.py").write_text(GAIN)
    node = "n: {type: torch, module: 'gain.py:Gain', args: {by: {parts: [1, 2]}}}"
    inner, x = graph_file(tmp_path, node, "inner.yaml"), noise(99)
    settings = {"g/n.args.nTimes": 2, "g.n.args.by.parts.1": 4}
    graph = load(tmp_path, "g: {type: graph, path: inner.yaml}", **settings)
    assert_close(graph.process(x, 8000), 10 * x)
    (tmp_path / "again.yaml").write_text(hopline.load(inner, **{"n.args.nTimes": 2}).to_yaml())
    assert_close(hopline.load(tmp_path / "again.yaml").process(x, 8000), 6 * x)
    with pytest.raises(hopline.HoplineError, match=r"args.by.parts is \[1, 2\], .* no entry '2'"):
        hopline.load(inner, **{"n.args.by.parts.2": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_module_may_be_a_saved_model(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(1, 1, 5, padding=2), nn.Tanh()), noise(1, 500)
    torch.jit.trace(model, torch.tensor(x)[None]).save(tmp_path / "net.pt")
    graph = load(tmp_path, "n: {type: torch, module: net.pt}")
    assert_close(streamed(graph, x, 8000), model(torch.tensor(x)).detach())
    assert str(tmp_path / "net.pt") in graph.to_yaml()
    with pytest.raises(hopline.HoplineError, match="takes no `weights`"):
        load(tmp_path, "n: {type: torch, module: net.pt, weights: net.pt}")


def test_a_part_of_an_onnx_file_runs_and_takes_another_file_s_weights(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    def write(name, gain):
        x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 1, "t"]) for n in "xy")
        nodes = [
            helper.make_node("Neg", ["x"], ["negated"]),
            helper.make_node("Mul", ["negated", "gain"], ["scaled"]),
            helper.make_node("Tanh", ["scaled"], ["y"]),
        ]
        weights = [numpy_helper.from_array(np.full(1, gain, "f"), "gain")]
        graph = helper.make_graph(nodes, "net", [x], [y], weights)
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / name)

    write("net.onnx", 2)
    write("later.onnx", 3)
    node, x = "n: {type: torch, module: net.onnx, inputs: [negated], outputs: [scaled]}", noise(160)
    with load(tmp_path, node).open(8000) as stream:
        assert_close(stream.push(x), 2 * x)
        stream.load_weights("n", tmp_path / "later.onnx")
        assert_close(stream.push(x), 3 * x)
