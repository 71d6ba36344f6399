"""A webcam's 720p at 30 frames a second: live for two minutes, and from a file.

`HOPLINE_BENCH_VIDEO` may name footage to use in place of a test picture with camera noise.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hopline.errors import RunError
from hopline.tools.bench import Rows
from hopline.tools.bench.material import command
from hopline.tools.bench.video import H264, ffmpeg, require_ffmpeg

GRAPHS = ("copy", "video-denoise", "blur")
_RATE, _CLIP_SECONDS, _FILE_LOOPS = 30, 4, 5
_TEST_PICTURE = "testsrc2=s=1280x720:r=30,noise=alls=6:allf=t"


def _clips(folder: Path) -> tuple[Path, Path]:
    """As a webcam sends it, in Motion JPEG of 4:2:2, and as a file of H.264."""
    footage = os.environ.get("HOPLINE_BENCH_VIDEO")
    source = (
        ("-stream_loop", "-1", "-i", footage) if footage else ("-f", "lavfi", "-i", _TEST_PICTURE)
    )
    fitted = (*source, "-an", "-t", str(_CLIP_SECONDS), "-s", "1280x720", "-r", str(_RATE))
    sent, short, stored = (folder / name for name in ("sent.nut", "short.mp4", "stored.mp4"))
    ffmpeg(*fitted, "-c:v", "mjpeg", "-q:v", "3", "-pix_fmt", "yuvj422p", sent)
    ffmpeg(*fitted, *H264, "-pix_fmt", "yuv420p", short)
    ffmpeg("-stream_loop", str(_FILE_LOOPS - 1), "-i", short, "-c", "copy", stored)
    return sent, stored


@contextmanager
def _camera(clip: Path) -> Iterator[str]:
    """Sends the clip over and over in real time, to whoever connects on the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    sending = ("-c", "copy", "-flush_packets", "1", "-f", "nut", f"{url}?listen=1&tcp_nodelay=1")
    arguments = ["ffmpeg", "-v", "quiet", "-re", "-stream_loop", "-1", "-i", str(clip), *sending]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL) as sender:
        try:
            time.sleep(1)  # until it listens
            yield f"camera:{url}"
        finally:
            sender.kill()


@contextmanager
def _viewer() -> Iterator[str]:
    """Takes a stream on the loopback, and throws it away."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def drain() -> None:
            with server.accept()[0] as connection:
                while connection.recv(2**20):
                    pass

        threading.Thread(target=drain, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


def _video_report(folder: Path, *arguments: str | Path) -> dict[str, Any]:
    command("run", *arguments, "--force", "--report", report := folder / "report.json")
    video: dict[str, Any] = json.loads(report.read_text())["video"]
    return video


def live(graph: str, clip: Path, seconds: float) -> dict[str, Any]:
    """The latency is from a JPEG's arrival until its H.264 has been sent."""
    for length in (0.5, seconds):  # the first compiles
        with _camera(clip) as camera, _viewer() as viewer:
            options = ("-i", camera, "-o", viewer, "--duration", str(length))
            video = _video_report(clip.parent, graph, *options)
    latency, due = video["measured_latency_ms"], round(seconds * _RATE)
    # A frame that the run never read is lost too, though it could not count it.
    lost = max(video["dropped_frames"], due - video["frames"])
    return {
        "case": f"{graph}, live for {seconds:g} s",
        "frames a second": video["fps"],
        "dropped %": 100 * lost / due,
        "graph ms": video["frame_ms"]["p50"],
        **{f"latency {name} ms": latency[name] for name in ("p50", "p99", "max")},
    }


def on_a_file(graph: str, clip: Path) -> dict[str, Any]:
    """With decoding and encoding."""
    arguments = (graph, "-i", clip, "-o", clip.with_name("out.mp4"))
    _video_report(clip.parent, *arguments, "--duration", "0.1")  # compiles
    video = _video_report(clip.parent, *arguments)
    return {"case": f"{graph}, a file of {video['frames']} frames", "frames a second": video["fps"]}


def run(seconds: float = 120) -> Rows:
    require_ffmpeg()
    rows: Rows = []
    with tempfile.TemporaryDirectory() as name:
        sent, stored = _clips(Path(name))
        for graph in GRAPHS:
            try:
                rows += [on_a_file(graph, stored), live(graph, sent, seconds)]
            except RunError as error:  # as when `blur` has no model
                rows.append({"case": graph, "failed": str(error).splitlines()[0]})
    return rows
