"""Signals and pieces of graphs for the tests of the `onnx` node."""

import pytest

import hopline

from support.graphs import noise

SOUND = noise(2, 1024)
STFT = "s: {type: stft, window: 14, hop: 4}\n"  # 8 bins
MAGNITUDES = STFT + "a: {type: magnitude}\n"
FEATURES = "\nout: {type: features_out}"


def refused(graph, message):
    with pytest.raises(hopline.HoplineError, match=message):
        graph.plan(8000, 2)
