import json
import subprocess

import numpy as np

import hopline
from hopline.media.formats import Encoding
from hopline.run.binding import bind
from hopline.run.files import run_files

from support.programs import ffmpeg


def run(graph, source, target, codec=(), quality=None, allow=(), **options):
    graph = hopline.load(graph) if isinstance(graph, str) else graph
    sources = [str(each) for each in (source if isinstance(source, list) else [source])]
    bound = bind(graph, sources, "input"), bind(graph, str(target), "output")
    run_files(
        graph, *bound, encoding=Encoding(tuple(codec), quality, None, tuple(allow)), **options
    )
    return target


def make(path, *sources, options=""):
    """From FFmpeg's own generators."""
    ffmpeg(
        *(word for source in sources for word in ("-f", "lavfi", "-i", source)),
        *options.split(),
        path,
    )
    return path


def ffprobe(path, *arguments):
    command = ["ffprobe", "-v", "error", *arguments, "-of", "json", str(path)]
    return json.loads(subprocess.check_output(command))


def tracks(path, kind=None):
    return [
        each
        for each in ffprobe(path, "-show_streams")["streams"]
        if kind in (None, each["codec_type"])
    ]


def stamps(path):
    packets = ffprobe(path, "-select_streams", "v:0", "-show_entries", "packet=pts_time")["packets"]
    return np.sort([float(packet["pts_time"]) for packet in packets])


def frames(path, layout="rgb24"):
    """(n, height, width, colours), upright, as the ffmpeg command decodes them."""
    track = tracks(path, "video")[0]
    turned = any(abs(data.get("rotation", 0)) == 90 for data in track.get("side_data_list", ()))
    size = (track["width"], track["height"]) if turned else (track["height"], track["width"])
    raw = ffmpeg(
        "-i",
        path,
        "-an",
        "-fps_mode",
        "passthrough",
        "-sws_flags",
        "accurate_rnd+full_chroma_int",
        "-f",
        "rawvideo",
        "-pix_fmt",
        layout,
        "-",
    )
    return (
        np.frombuffer(raw, np.uint8).reshape(-1, *size, 3 if layout == "rgb24" else 1).astype(int)
    )


def encoded(path, track):
    return ffmpeg("-i", path, "-map", f"0:{track}", "-c", "copy", "-f", "data", "-")


def scene(count, width=64, height=48, seed=0, speed=1):
    """RGB frames of a smooth texture with some edges, panning by `speed` pixels a frame."""
    rng, wide = np.random.default_rng(seed), width + 128
    hertz = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(wide))
    field = np.fft.ifft2(
        np.fft.fft2(rng.standard_normal((height, wide))) / (hertz + 0.02) ** 2
    ).real
    field = 128 + 35 * field / field.std() + 25 * np.sign(field)
    picture = (field[..., None] * (1, 0.9, 0.8)).clip(16, 240).astype(np.uint8)
    return np.stack([np.roll(picture, -speed * index, 1)[:, :width] for index in range(count)])


def psnr(clean, seen):
    return 10 * np.log10(255**2 / np.mean(np.square(clean.astype(float) - seen)))
