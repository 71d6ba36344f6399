"""What a window hands to the process that shows it. test_live_video.py looks at a real one."""

import io
from fractions import Fraction
from unittest import mock

import numpy as np

from hopline.graph.spec import Spec
from hopline.media import window
from hopline.media.timeline import Timed


def test_pixels_that_are_not_square_keep_the_picture_s_shape(monkeypatch):
    process = mock.Mock(stdout=io.BytesIO(b"ready\n"))
    process.stdin.fileno.return_value = 2**20  # no open file
    start = mock.Mock(return_value=process)
    monkeypatch.setattr(window, "require_screen", lambda: None)
    monkeypatch.setattr(window.subprocess, "Popen", start)
    shown = window.Window("a title", Spec.video(25, 90, 72).but(pixel_aspect=Fraction(64, 45)))
    shown.show(Timed("video", np.zeros((3, 72, 90), np.uint8), Fraction(0)))
    shown.close()
    assert start.call_args.args[0][-2:] == ["128", "72"]
    assert len(process.stdin.write.call_args.args[0]) == 128 * 72 * 3
