"""What a camera is asked for, and what becomes of what it grants."""

import numpy as np
import pytest

import hopline
from hopline.graph import planes
from hopline.media.camera import Camera
from hopline.tools import LiveRun

from support.video import frames, tracks
from support.webcam import RED, USB_2, plug_in

HD = (1280, 720)


@pytest.mark.parametrize(
    ("modes", "size", "granted"),
    [
        (USB_2, None, (640, 480, 30, "YUYV")),
        (USB_2, HD, (*HD, 30, "MJPG")),
        ({"YUYV": {(640, 480): 30}, "MJPG": {HD: 30}}, HD, (*HD, 30, "MJPG")),
        ({"YUYV": {HD: 30}, "MJPG": {HD: 60}}, HD, (*HD, 30, "YUYV")),
        ({"YUYV": {HD: 20}, "MJPG": {(640, 480): 30}}, HD, (*HD, 20, "YUYV")),
    ],
)
def test_it_is_asked_for_a_format_that_holds_the_size_and_rate(modes, size, granted, monkeypatch):
    plug_in(monkeypatch, modes)
    camera = Camera("camera", size)
    assert camera.mode == granted and (*camera.spec.size, camera.spec.rate) == granted[:3]


@pytest.mark.parametrize(
    ("name", "backend"), [("YUYV", "V4L2"), ("MJPG", "V4L2"), ("NV12", "MSMF")]
)
def test_each_format_gives_the_same_colour_in_both_forms(name, backend, monkeypatch):
    plug_in(monkeypatch, {name: {HD: 120}}, backend, broken=3)
    camera = Camera("camera", HD)
    assert abs(camera.read().T - np.array([255, 0, 0])).max() <= 4
    camera.spec = camera.spec_in_planes
    luma, chroma = planes.split(camera.read(), camera.spec)
    assert all(
        abs(x.astype(int) - y).max() <= 1 for x, y in zip((*luma, *chroma), RED, strict=True)
    )


def test_a_camera_that_sends_only_broken_frames_or_another_size_is_refused(monkeypatch):
    plug_in(monkeypatch, {"MJPG": {(64, 48): 240}}, broken=1000)
    with pytest.raises(hopline.HoplineError, match="gives no picture"):
        Camera("camera")
    plug_in(monkeypatch, {"MJPG": {(64, 48): 240}})
    with pytest.raises(hopline.HoplineError, match="gives 64×48, not the size"):
        Camera("camera", HD)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [("a.mp4", (), "yuv420p"), ("a.mkv", "ffv1", "yuv444p"), ("a.y4m", (), "yuv444p")],
)
def test_a_run_reports_what_was_granted_and_keeps_what_its_file_can(
    name, codec, layout, monkeypatch, tmp_path
):
    plug_in(monkeypatch, {"YUYV": {(64, 48): 20}})
    target = str(tmp_path / name)
    with pytest.warns(hopline.HoplineWarning, match="no format that holds 30"):
        run = LiveRun(hopline.load("copy"), "camera", target, codec=codec)
    with run:
        while not run.report()["video"]["frames"]:
            assert not run.wait(0.02)
    video = run.report()["video"]
    assert video["camera"] == {"width": 64, "height": 48, "rate": 20, "format": "YUYV"}
    assert video["in_planes"] == (layout == "yuv420p") and tracks(target)[0]["pix_fmt"] == layout
    assert abs(frames(target) - (255, 0, 0)).max() <= 6
