"""Every shipped graph gives the same output after a trip through `to_yaml()`.

This compiles them all. The quick form, which compares their nodes, is in test_builder.py.
"""

import numpy as np
import pytest

import hopline
from hopline.graph import reader

from support import version1
from support.segmenter import made_up_segmenter
from support.sofa import write_sofa
from support.speech import TINY, tiny_whisper
from support.voices import write_voice


def settings_for(name, folder):
    if name == "hrtf":
        return {"sofa": write_sofa(folder / "head.sofa")}
    if name == "blur":
        return {"model": made_up_segmenter(folder)}
    if name == "speak":
        return {"voice": str(write_voice(folder / "tiny.onnx"))}
    if "language" not in reader.read(reader.find(name)).params:
        return {}
    tiny_whisper()
    return TINY


def signal_for(graph, port):
    """An input, and its rate."""
    speech = version1.speech()[:24000]
    if graph.kinds(port) == ("video",):
        return np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8), 2
    if graph.kinds(port) == ("text",):
        return "Some words.", 16000
    if graph.kinds(port) == ("tokens",):
        return hopline.load("encode").process(speech, 16000), 16000
    return speech, 16000


@pytest.mark.long
@pytest.mark.parametrize("name", reader.shipped())
def test_it_gives_the_same_output(name, tmp_path):
    graph = hopline.load(name, **settings_for(name, tmp_path))
    (path := tmp_path / "written.yaml").write_text(graph.to_yaml(), "utf-8")
    inputs = {port: signal_for(graph, port) for port in graph.inputs}
    signals = {port: signal for port, (signal, _) in inputs.items()}
    rates = {port: rate for port, (_, rate) in inputs.items()}
    wanted = graph.process(signals, rates)
    assert len(wanted)
    np.testing.assert_equal(hopline.load(path).process(signals, rates), wanted)
