"""`hopline demo webcam`, with a stand-in for the camera."""

import re

import numpy as np
import pytest

import hopline
from hopline.media.screen import Screen
from hopline.run import rig
from hopline.tools import comparison
from hopline.tools.commands.demo_webcam import webcam

from support.graphs import graph_file
from support.webcam import plug_in


def test_it_names_all_that_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(hopline.HoplineError, match=r"(?s)no camera.*--camera.*no screen"):
        webcam(camera=str(tmp_path / "none"))


def test_it_takes_only_a_graph_of_pictures(monkeypatch):
    plug_in(monkeypatch)
    monkeypatch.setenv("DISPLAY", ":0")
    with pytest.raises(hopline.HoplineError, match="call does not have just one input"):
        webcam("call")


def test_it_shows_before_and_after_with_its_figures(monkeypatch, tmp_path):
    shown, labels = [], []

    class Window(Screen):
        def __init__(self, title, spec):
            assert title == "Hopline: small" and spec.in_planes and spec.size == (480, 240)
            super().__init__("window")

        def _draw(self, pixels):
            shown.append(pixels[0, :240])

        @property
        def was_closed(self):
            return bool(labels)

    class Readout(comparison.Readout):
        def __call__(self):
            words = super().__call__()
            labels.extend([words] if words else [])
            return words

    plug_in(monkeypatch, {"YUYV": {(320, 240): 30}})  # which is not the size that it asks for
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(rig, "Window", Window)
    monkeypatch.setattr(comparison, "Readout", Readout)
    monkeypatch.setattr(comparison, "_READING_SECONDS", 0.2)
    nodes = "input: {type: video_in}\na: {type: resize, scale: 0.5}\noutput: {type: video_out}"
    webcam(str(graph_file(tmp_path, nodes, "small.yaml")), duration=30)
    assert re.fullmatch(r"\d+ frames a second, \d+ ms", labels[0])
    before, after = np.split(shown[-1], [320], 1)
    assert (before[100:] == 81).all() and (after[120:180] == 81).all() and after[0, 0] == 16
    assert min(before[:40].max(), after[60:100].max()) > 150  # the white of the words
