import json
import re
import subprocess

import numpy as np

import hopline
from hopline.media.formats import Encoding
from hopline.run.binding import bind
from hopline.run.files import run_files

from support.graphs import load
from support.programs import ffmpeg, ffmpeg_into


class _Quieter(hopline.HostNode):
    def process(self, chunk):
        return chunk * np.float32(10 ** (-1 / 20))


def quieter():
    """A graph that takes 1 dB off the sound. Unlike `gain`, it compiles nothing for a new format."""
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add(_Quieter, build.add("audio_in")))
    return build.build()


def through(folder, nodes="", colour="native"):
    """A graph of pictures."""
    lines = [f"input: {{type: video_in, colour: {colour}}}", nodes, "output: {type: video_out}"]
    return load(folder, "\n".join(filter(None, lines)))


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
    inputs = (word for source in sources for word in ("-f", "lavfi", "-i", source))
    return ffmpeg_into(path, *inputs, *options.split())


def ffprobe(path, *arguments):
    command = ["ffprobe", "-v", "error", *arguments, "-of", "json", f"file:{path}"]
    return json.loads(subprocess.check_output(command))


def tracks(path, kind=None):
    return [
        each
        for each in ffprobe(path, "-show_streams")["streams"]
        if kind in (None, each["codec_type"])
    ]


def sound_of(path):
    return tracks(path, "audio")[0]


def picture_of(path):
    return tracks(path, "video")[0]


def track_and_size(path):
    """Of a file with one track. The size is that of its packets, in bytes."""
    found = ffprobe(path, "-show_streams", "-show_entries", "packet=size")
    (track,) = found["streams"]
    return track, sum(int(packet["size"]) for packet in found["packets"])


def stamps(path):
    packets = ffprobe(path, "-select_streams", "v:0", "-show_entries", "packet=pts_time")["packets"]
    return np.sort([float(packet["pts_time"]) for packet in packets])


def raw_frames(path, layout, *input_options):
    """The bytes of all frames, in one of FFmpeg's pixel formats."""
    output = ("-an", "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", layout, "-")
    return ffmpeg(*input_options, "-i", path, *output)


def frames(path, layout="rgb24"):
    """(n, height, width, colours), upright, as the ffmpeg command decodes them: rgb24 or gray."""
    codec, colours = {"rgb24": ("ppm", 3), "gray": ("pgm", 1)}[layout]
    options = "-map 0:v:0 -fps_mode passthrough -sws_flags accurate_rnd+full_chroma_int"
    images = ffmpeg("-i", path, *options.split(), "-c:v", codec, "-pix_fmt", layout, "-f", "image2pipe", "-")  # fmt: skip
    header = re.match(rb"P[56]\n(\d+) (\d+)\n255\n", images)  # each image has the same
    assert header, f"{path} has no frames"
    shape = (int(header[2]), int(header[1]), colours)
    rows = np.frombuffer(images, np.uint8).reshape(-1, header.end() + np.prod(shape))
    return rows[:, header.end() :].reshape(-1, *shape).astype(int)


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


def grainy(clip):
    grain = np.random.default_rng(0).normal(0, 15, clip.shape)
    return (clip + grain).clip(0, 255).astype(np.uint8)


def psnr(clean, seen):
    return 10 * np.log10(255**2 / np.mean(np.square(clean.astype(float) - seen)))
