"""Video, by the PSNR of its luma. Each clip is first halved, which hides what its codec did."""

from __future__ import annotations

import functools
import itertools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.media import pixels
from hopline.program.value import Array
from hopline.tools.scoring.case import Case
from hopline.tools.train.corpus import video_files

NOISE = 15  # of 255, on luma and on subsampled chroma
_COLOUR, _MOST_FRAMES = "bt601", 150


def psnr(clean: Array, seen: Array) -> float:
    """The mean over frames, which are (n, 3, height, width)."""
    errors = np.square(clean[:, 0].astype(np.float32) - seen[:, 0]).mean((1, 2))
    return float(np.mean(10 * np.log10(255**2 / np.maximum(errors, 1e-3))))


def read_clip(path: Path) -> Array:
    frames = itertools.islice(pixels.decoded_frames(path), _MOST_FRAMES)
    return np.stack([pixels.shrunk(frame, 2) for frame in frames])


def halved(clip: Array) -> Array:
    """By area."""
    blocks = clip.reshape(*clip.shape[:2], clip.shape[2] // 2, 2, -1, 2)
    return np.asarray(blocks.mean((3, 5), np.float32).round(), np.uint8)


def with_noise(clip: Array, seed: int = 0) -> Array:
    noise = NOISE * np.random.default_rng(seed).standard_normal(clip.shape, np.float32)
    noisy = clip + noise
    chroma = halved(clip[:, 1:]) + noise[:, 1:, ::2, ::2]
    noisy[:, 1:] = chroma.repeat(2, 2).repeat(2, 3)
    return np.asarray(noisy.round().clip(0, 255), np.uint8)


def streamed(graph: Graph, clip: Array, backend: str = "auto") -> Array:
    """YCbCr in and out. The graph's input must have `colour: native`."""
    spec = Spec.video(30, clip.shape[3], clip.shape[2], _COLOUR)
    with Feed(Engine(graph.plan_for({graph.inputs[0]: spec}, backend))) as feed:
        parts = [feed.push({graph.inputs[0]: frame[..., None]}) for frame in clip]
        made = [part[graph.outputs[0]] for part in (*parts, feed.flush())]
    return np.concatenate([np.moveaxis(frames, -1, 0) for frames in made])


def lanczos(clip: Array) -> Array:
    converter, size = pixels.Converter(), (2 * clip.shape[3], 2 * clip.shape[2])
    return np.stack([converter.resized(frame, size, "lanczos") for frame in clip])


def _hqdn3d_luma(noisy: Array, strengths: tuple[float, ...]) -> Array:
    """The filter treats each plane apart. PyAV's own FFmpeg lacks it."""
    size = f"{noisy.shape[3]}x{noisy.shape[2]}"
    raw = ["-f", "rawvideo", "-pix_fmt", "gray", "-s", size]
    setting = "hqdn3d={0}:{0}:{1}:{1}".format(*strengths)
    command = ["ffmpeg", "-v", "error", *raw, "-i", "-", "-vf", setting, *raw, "-"]
    try:
        done = subprocess.run(command, input=noisy.tobytes(), capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise HoplineError(
            f"the baseline needs ffmpeg's hqdn3d: {error}\nInstall ffmpeg."
        ) from None
    return np.frombuffer(done.stdout, np.uint8).reshape(noisy.shape)


def best_hqdn3d(clean: Array, noisy: Array) -> Array:
    """At the spatial and temporal strengths that suit this very clip best."""

    @functools.cache
    def quality(strengths: tuple[float, ...]) -> float:
        return psnr(clean, _hqdn3d_luma(noisy[:, :1], strengths))

    best: tuple[float, ...] = (30, 40)
    for factor in (1.7, 1.3, 1.1):
        best = max(itertools.product(*((x / factor, x, x * factor) for x in best)), key=quality)
    return np.concatenate([_hqdn3d_luma(plane, best) for plane in np.split(noisy, 3, 1)], 1)


def _as_rgb(clip: Array) -> Array:
    return pixels.Converter().recoloured(clip[len(clip) // 2], _COLOUR, RGB).transpose(1, 2, 0)


def cases(graph: Graph, folder: Path, backend: str) -> Iterator[Case]:
    """A graph that doubles the size gets area-shrunk frames. Any other gets noisy ones."""
    if getattr(graph.definition.nodes[graph.inputs[0]].node, "colour", "") != "native":
        raise HoplineError("video is scored in YCbCr.\nGive its video_in:  colour: native")
    for path in video_files(folder):
        clean = read_clip(path)
        kinds = {type(declared.node).__name__ for declared in graph.definition.nodes.values()}
        if "Upscale" in kinds:
            given = halved(clean)
            versions = {"input": given.repeat(2, 2).repeat(2, 3), "Lanczos": lanczos(given)}
        else:
            given = with_noise(clean)
            versions = {"input": given, "hqdn3d": best_hqdn3d(clean, given)}
        versions["output"] = streamed(graph, given, backend)
        if versions["output"].shape != clean.shape:
            raise HoplineError("this graph changes the frames' size or count.\nScore another.")
        scores = {name: {"psnr": psnr(clean, clip)} for name, clip in versions.items()}
        samples = {name: _as_rgb(clip) for name, clip in ({"reference": clean} | versions).items()}
        yield Case(str(path.relative_to(folder)), scores, samples, None)
