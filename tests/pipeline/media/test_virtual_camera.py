"""`-o camera`, on terminals that stand in for devices, whose ioctls a C program answers."""

import ctypes
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.media import v4l2, virtual_camera
from hopline.run.files import run_files
from hopline.tools import LiveRun

from support import webcam
from support.programs import ROOT, ffmpeg, require
from support.video import make

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Video4Linux")
LOOPBACK, WEBCAM = b"v4l2 loopback", b"uvcvideo"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    require("gcc")
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    source = ROOT / "tests" / "support" / "v4l2_driver.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return ctypes.CDLL(str(library))


class Device:
    def __init__(self, path, name, is_free):
        import tty

        self.name, self.is_free, self._written = name, is_free, bytearray()
        self._reading, self._writing = os.openpty()
        tty.setraw(self._writing)
        self.number = os.fstat(self._writing).st_rdev
        path.symlink_to(os.ttyname(self._writing))
        self._thread = threading.Thread(target=self._read)
        self._thread.start()

    def _read(self):
        with suppress(OSError):  # once nobody has it open
            while part := os.read(self._reading, 2**16):
                self._written += part
        os.close(self._reading)

    def unplugged(self):
        """Returns all that was written to it."""
        if self._thread.is_alive():
            os.close(self._writing)
            self._thread.join(20)
            assert not self._thread.is_alive(), "the device was left open"
        return bytes(self._written)


@pytest.fixture
def plug_in(driver, tmp_path, monkeypatch):
    import fcntl

    devices = {}

    def plug_in(number, name, is_free=True):
        device = Device(tmp_path / "dev" / f"video{number}", name, is_free)
        monkeypatch.setattr(v4l2, "MAJOR", os.major(device.number))
        devices[device.number] = device
        return device

    def ioctl(descriptor, request, argument):
        device = devices[os.fstat(descriptor).st_rdev]
        given = ctypes.c_ulong(request), ctypes.byref(argument), device.name, device.is_free
        if failure := driver.answer(*given):
            raise OSError(failure, os.strerror(failure))

    (tmp_path / "dev").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(virtual_camera, "DEVICE_FOLDER", tmp_path / "dev")
    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    variable(driver, "kept_width").value = 0
    yield plug_in
    for device in devices.values():
        device.unplugged()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.y4m"
    return str(
        make(
            path,
            "testsrc2=s=64x48:r=30000/1001:d=0.2,noise=alls=9:allf=t",
            options="-pix_fmt yuv420p",
        )
    )


def variable(driver, name):
    return ctypes.c_uint.in_dll(driver, name)


def play(source, target):
    with LiveRun(hopline.load("copy"), source, target) as run:
        run.wait()
    return run.report()["video"]


def test_frames_reach_the_first_free_loopback_and_never_the_webcam(plug_in, driver, clip):
    others = plug_in(0, WEBCAM), plug_in(2, LOOPBACK, is_free=False), plug_in(11, LOOPBACK)
    device = plug_in(9, LOOPBACK)
    report = play(clip, "camera")
    granted = [variable(driver, x).value for x in ("width", "height", "numerator", "denominator")]
    assert granted == [64, 48, 1001, 30000]
    given = np.frombuffer(ffmpeg("-i", clip, "-f", "rawvideo", "-"), "u1").reshape(6, -1)
    written = np.frombuffer(device.unplugged(), "u1").reshape(-1, given.shape[1])
    order = [given.tolist().index(frame) for frame in written.tolist()]
    assert order == sorted(set(order)) and order[-1] == 5
    assert len(order) + report["dropped_frames"] == 6
    assert report["in_planes"] and report["measured_latency_ms"]["max"] > 0
    assert not any(each.unplugged() for each in others)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("-vf scale=out_color_matrix=bt709,format=yuv420p -colorspace bt709", (64, 48)),
        ("-vf format=yuv444p10le,scale=33:25,setsar=1", (34, 26)),
        ("-vf format=bgr0,setsar=2", (128, 48)),
    ],
)
def test_any_video_becomes_what_a_call_expects(options, size, plug_in, driver):
    device = plug_in(10, LOOPBACK)
    red = "color=red:s=64x48:r=25:d=0.04,format=rgb24"
    play(make("red.mkv", red, options=f"{options} -c:v ffv1"), "camera:10")
    assert (variable(driver, "width").value, variable(driver, "height").value) == size
    quarters = np.frombuffer(device.unplugged(), "u1").reshape(6, size[0] * size[1] // 4)
    assert abs(quarters.astype(int).T - (81, 81, 81, 81, 90, 240)).max() <= 3


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("camera", "there is no virtual camera.*\n.*v4l2loopback"),
        ("camera:0", "is 'Card of uvcvideo', and not a v4l2loopback device"),
        ("camera:7", "video7: No such file"),
        ("camera:kept.mp4", "not a video device"),
        ("camera:new.mp4", "No such file"),
        ("camera:rtsp://me:secret@127.0.0.1/a", "cannot write to camera:rtsp://127.0.0.1\\.\n"),
    ],
)
def test_nothing_else_is_written_to(target, words, plug_in, clip):
    real = plug_in(0, WEBCAM)
    Path("kept.mp4").write_text("mine")
    with pytest.raises(hopline.HoplineError, match=words):
        play(clip, target)
    assert not real.unplugged() and Path("kept.mp4").read_text() == "mine"
    assert sorted(path.name for path in Path().iterdir()) == ["dev", "kept.mp4"]


def test_a_loopback_that_is_read_or_taken_is_refused(plug_in):
    plug_in(0, LOOPBACK)
    plug_in(3, LOOPBACK, is_free=False)
    with pytest.raises(hopline.HoplineError, match="video0 is an input too"):
        virtual_camera.find("camera:0", inputs=["camera"])
    with pytest.raises(hopline.HoplineError, match="another program writes to it"):
        virtual_camera.find("camera", inputs=["camera"])


def test_a_device_that_keeps_another_format_gets_no_frame(plug_in, driver, clip):
    device, variable(driver, "kept_width").value = plug_in(10, LOOPBACK), 640
    with pytest.raises(hopline.HoplineError, match="keeps its format of 640×48"):
        play(clip, "camera")
    assert not device.unplugged()


def test_a_device_that_fails_ends_the_run(plug_in, clip, monkeypatch):
    plug_in(10, LOOPBACK)
    monkeypatch.setattr(os, "write", lambda descriptor, data: 1)
    with pytest.raises(hopline.RunError, match="video10: it took only part of a frame"):
        play(clip, "camera")


def test_a_file_that_is_named_camera_is_left_alone(plug_in, clip):
    Path("camera").write_text("mine")
    graph = hopline.load("copy")
    with pytest.raises(hopline.HoplineError, match="cannot tell a format"):
        run_files(graph, {"input": clip}, {"output": "camera"}, force=True)
    assert Path("camera").read_text() == "mine"


def test_camera_means_the_webcam_as_an_input_and_the_loopback_as_an_output(plug_in, monkeypatch):
    webcam.plug_in(monkeypatch, {"YUYV": {(64, 48): 30}})
    real, device = plug_in(0, WEBCAM), plug_in(10, LOOPBACK)
    with LiveRun(hopline.load("copy"), "camera", "camera") as run:
        while not run.report()["video"]["frames"]:
            assert not run.wait(0.02)
    quarters = np.frombuffer(device.unplugged(), "u1").reshape(-1, 6, 64 * 48 // 4)
    assert len(quarters) and (quarters.swapaxes(1, 2) == (81, 81, 81, 81, 90, 240)).all()
    assert not real.unplugged()


def test_other_systems_are_pointed_to_obs(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(hopline.HoplineError, match="OBS"):
        virtual_camera.find("camera")
