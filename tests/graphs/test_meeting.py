"""The manual's graph for calls, which has `denoise` and `blur` together."""

import numpy as np
import pytest

import hopline
from hopline.tools.commands.demo import CLIP
from hopline.tools.comparison import Readout, side_by_side

from support.examples import BLOCK
from support.programs import ROOT, decode, ffmpeg
from support.segmenter import made_up_segmenter
from support.video import frames, run, stamps

pytestmark = pytest.mark.long


def test_sound_and_picture_leave_in_step(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs" / "video.md").read_text("utf-8"))
    (text,) = (code for _, title, code in blocks if title == "meeting.yaml")
    (tmp_path / "meeting.yaml").write_text(text)
    graph = hopline.load(tmp_path / "meeting.yaml", model=made_up_segmenter(tmp_path))
    flash = "color=black:s=96x54:r=25,negate=enable='eq(n,20)'"
    source = tmp_path / "in.mkv"
    ffmpeg("-f", "lavfi", "-i", flash, "-i", CLIP, "-t", 2, "-c:v", "ffv1", "-c:a", "flac", source)
    made = run(graph, source, tmp_path / "out.mkv")
    assert np.array_equal(stamps(source), stamps(made))
    assert np.flatnonzero(frames(made, "gray").mean((1, 2, 3)) > 128).tolist() == [20]
    before, after = decode(source)[0], decode(made)[0]
    likeness = np.fft.irfft(np.fft.rfft(before) * np.fft.rfft(after).conj())
    assert len(before) == len(after) and likeness.argmax() == 0
    assert not np.array_equal(before, after)


def test_the_demo_keeps_blurs_strength_live(tmp_path):
    graph = side_by_side(hopline.load("blur", model=made_up_segmenter(tmp_path)), Readout())
    with graph.open(25, size=(96, 54)) as stream:
        assert stream.feed.controls.names == ["strength"]
