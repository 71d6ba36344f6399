"""Whole models in the `onnx` node: one made here, a published one, and Hopline's own exports."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import parser

import hopline
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.commands import invoke
from support.graphs import graph_file, load, noise, streamed
from support.onnx_node import FEATURES, MAGNITUDES, SOUND, STFT
from support.streams import assert_close


def test_a_graph_reads_its_model_once_and_a_new_graph_reads_it_again(model, graph):
    model("(float[1,8] x) => (float[1,8] y)", "y = Identity(x)")
    with graph("hop: 8").open(8000, 2) as stream:
        model("(float[1,8] x) => (float[1,8] y)", "y = Neg(x)")
        assert_close(stream.push(SOUND), SOUND)
        state = stream.save_state()
    assert_close(graph("hop: 8").process(SOUND, 8000), -SOUND)
    with (
        graph("hop: 8").open(8000, 2) as stream,
        pytest.raises(hopline.HoplineError, match="other weights"),
    ):
        stream.load_state(state)


# Gives its input three steps late, times a gain that is state too. Its cache starts too long.
LAGGING = """
<ir_version: 9, opset_import: ["": 18]>
lagging (float[1, 8] x, float[1, N] cache, float[1] gain) => (float[1, 8] y, float[1, M] next, float[1] same) {
    three = Constant<value_ints = [-3]>()
    eleven = Constant<value_ints = [-11]>()
    end = Constant<value_ints = [99]>()
    axis = Constant<value_ints = [1]>()
    both = Concat<axis = 1>(cache, x)
    late = Slice(both, eleven, three, axis)
    rounded = Round(late)
    y = Mul(rounded, gain)
    next = Slice(both, three, end, axis)
    same = Identity(gain)
}
"""


def test_an_onnx_model_with_delay_scale_and_state_that_changes_shape(tmp_path):
    onnx.save(parser.parse_model(LAGGING), tmp_path / "m.onnx")
    np.save(tmp_path / "cache.npy", np.zeros((1, 20), "f"))
    node = "m: {type: onnx, path: m.onnx, hop: 8, delay: 3, scale: 32768, initial: {gain: 0.5, cache: cache.npy}%s}"
    graph, x = load(tmp_path, node % ""), noise(2, 1003)
    assert_close(streamed(graph, x, 8000), x / 2)
    assert graph.plan(8000)["latency_ms"]["algorithmic"] == 11 / 8
    with graph.open(8000, 2) as first, graph.open(8000, 2) as second:
        first.push(x[:, :77])
        second.load_state(first.save_state())
        assert np.array_equal(first.push(x[:, 77:]), second.push(x[:, 77:]))
    with pytest.raises(hopline.HoplineError, match="Did you mean 'cache'"):
        load(tmp_path, node % ", state: {cach: next}").plan()
    if not torch.cuda.is_available():
        with pytest.raises(
            hopline.HoplineError,
            match=r"could not load its cuda provider|needs ONNX Runtime's GPU build",
        ):
            load(tmp_path, node % ", provider: cuda").plan()


def test_silero_vad_matches_its_own_package(tmp_path):
    if not importlib.util.find_spec("silero_vad"):
        pytest.skip("needs silero-vad")
    import silero_vad

    path, x = Path(silero_vad.__file__).parent / "data" / "silero_vad.onnx", read_mono(CLIP, 16000)
    nodes = f"""
        vad: {{type: onnx, path: '{path}', rate: 16000, hop: 512, context: 64, constants: {{sr: 16000}}}}
        speech: {{type: features_out}}
    """
    wanted = silero_vad.load_silero_vad(onnx=True).audio_forward(torch.tensor(x), 16000)[0]
    assert wanted.min() < 0.1 and wanted.max() > 0.9
    assert_close(streamed(load(tmp_path, nodes), x, 16000), wanted)


@pytest.mark.parametrize(
    ("nodes", "channels"),
    [
        (STFT + "g: {type: gain, db: -20}\ni: {type: istft}", 1),
        (STFT + FEATURES, 1),
        (MAGNITUDES + FEATURES, 2),
        ("l: {type: compressor}", 2),
    ],
)
def test_an_export_describes_itself(nodes, channels, graph, tmp_path):
    source = graph_file(tmp_path, nodes, "source.yaml")
    invoke("export", source, "-o", tmp_path / "m.onnx", "--rate", "8k", "--channels", channels)
    x, sink = 5 * SOUND[:, :999], FEATURES if FEATURES in nodes else ""
    wanted = hopline.load(source).process(x, 8000)
    assert_close(streamed(graph("", after=sink), x, 8000), wanted)
    with pytest.raises(hopline.HoplineError, match="exported for 8000 Hz, but gets 16000 Hz"):
        graph("", after=sink).plan(16000, 2)
    if not sink:
        about = json.loads(onnx.load(tmp_path / "m.onnx").metadata_props[0].value)
        hop, delay = about["inputs"][0]["hop"], about["outputs"][0]["delay"]
        assert_close(graph(f"hop: {hop}, delay: {delay}").process(x, 8000), wanted)
