"""Video files: the models' frame rates, memory over a long file, and `copy` beside ffmpeg."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from hopline.errors import HoplineError
from hopline.tools.bench import Rows
from hopline.tools.bench.material import command

H264 = ("-c:v", "libx264", "-preset", "veryfast", "-crf", "18")  # Hopline's defaults


def require_ffmpeg() -> None:
    if not shutil.which("ffmpeg"):
        raise HoplineError("this suite needs the ffmpeg command.\nInstall FFmpeg.")


def ffmpeg(*arguments: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments], check=True)
    return time.perf_counter() - began


def _clip(folder: Path, size: str, seconds: int) -> Path:
    """A moving test picture with camera noise: two seconds of it, over and over."""
    short, path = folder / "short.mp4", folder / f"{size}-{seconds}.mp4"
    ffmpeg("-f", "lavfi", "-i", f"testsrc2=s={size}:r=30:d=2,noise=alls=12:allf=t", *H264, short)
    ffmpeg("-stream_loop", str(seconds // 2 - 1), "-i", short, "-c", "copy", path)
    return path


def _model(graph: str, source: Path) -> dict[str, object]:
    report = source.with_suffix(".json")
    arguments = ("run", graph, "-i", source, "-o", source.with_name("out.mp4"), "--force")
    command(*arguments, "--duration", "0.1")  # compiles
    _, memory = command(*arguments, "--report", report)
    video = json.loads(report.read_text())["video"]
    case = f"{graph}, {source.stem.partition('-')[0]}, {video['frames']} frames"
    return {"case": case, "frames a second": video["fps"], "peak MiB": memory}


def _copy(source: Path) -> dict[str, object]:
    """From launch to exit, the best of two turns each."""
    target, ours, theirs = source.with_name("out.mp4"), [], []
    for _ in range(2):
        ours.append(
            command("run", "copy", "-i", source, "-o", target, "--codec", "h264", "--force")
        )
        theirs.append(ffmpeg("-i", source, *H264, target))
    seconds, memory = min(ours)
    return {
        "case": "copy, {}, {} s".format(*source.stem.split("-")),
        "peak MiB": memory,
        "seconds": seconds,
        "ffmpeg's": min(theirs),
        "× ffmpeg": seconds / min(theirs),
    }


def run() -> Rows:
    require_ffmpeg()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return [
            _model("upscale", _clip(folder, "320x180", 10)),
            _model("upscale", _clip(folder, "320x180", 60)),
            _model("video-denoise", _clip(folder, "640x360", 20)),
            _copy(_clip(folder, "640x360", 60)),
            _copy(_clip(folder, "1920x1080", 8)),
        ]
