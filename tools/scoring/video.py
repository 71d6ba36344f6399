"""Video, by its luma. Each clip is first halved, which hides what its codec did."""

from __future__ import annotations

import itertools
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.media import clips, pixels
from hopline.program.value import Array
from hopline.tools.scoring.case import HEADINGS, Case
from hopline.tools.scoring.pictures import in_time, psnr, ssim
from hopline.tools.train.camera import Camera
from hopline.tools.train.corpus import video_files

CAMERAS = {
    "psnr": Camera(15),
    "psnr_sensor": Camera(8, slope=0.6, clumping=0.25, chroma=0.6, chroma_clumping=0.2),
    "psnr_compressed": Camera(8, slope=0.6, chroma=0.6, h264=23),
    "psnr_clean": Camera(0),
}
"""What a denoiser is given, by the score's name."""
_CLOSELY_WATCHED = "psnr_sensor"  # its clip has a cut, and gets all the other scores too
_COLOUR, _MOST_FRAMES, _FRAMES_AFTER_CUT = "bt601", 150, 3


def read_clip(path: Path) -> Array:
    frames = itertools.islice(clips.decoded_frames(path), _MOST_FRAMES)
    return np.stack([clips.shrunk(frame, 2) for frame in frames])


def halved(clip: Array) -> Array:
    """By area."""
    blocks = clip.reshape(*clip.shape[:2], clip.shape[2] // 2, 2, -1, 2)
    return np.asarray(blocks.mean((3, 5), np.float32).round(), np.uint8)


def recorded(clip: Array, camera: Camera) -> Array:
    """In 4:2:0, with each chroma sample repeated."""
    count, _, height, width = clip.shape
    given = np.concatenate([clip[:, 0], halved(clip[:, 1:]).reshape(count, -1, width)], 1)
    noisy = camera.record(given, seed=0)
    chroma = noisy[:, height:].reshape(count, 2, height // 2, -1).repeat(2, 2).repeat(2, 3)
    return np.concatenate([noisy[:, None, :height], chroma], 1)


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


def _hqdn3d(plane: Array, settings: Sequence[tuple[float, ...]]) -> list[Array]:
    """At each pair of spatial and temporal strengths. PyAV's own FFmpeg lacks the filter."""
    raw = ["-f", "rawvideo", "-pix_fmt", "gray"]
    filters = [f"[0]hqdn3d={a}:{a}:{b}:{b}[out{n}];" for n, (a, b) in enumerate(settings)]
    results = "".join(f"[out{n}]" for n in range(len(settings)))
    join = f"vstack={len(settings)}" if len(settings) > 1 else "null"
    command = ["ffmpeg", "-v", "error", *raw, "-s", f"{plane.shape[3]}x{plane.shape[2]}", "-i", "-"]
    command += ["-filter_complex", "".join([*filters, results, join]), *raw, "-"]
    try:
        done = subprocess.run(command, input=plane.tobytes(), capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise HoplineError(
            f"the baseline needs ffmpeg's hqdn3d: {error}\nInstall ffmpeg."
        ) from None
    stacked = np.frombuffer(done.stdout, np.uint8).reshape(len(plane), -1, *plane.shape[2:])
    return np.split(stacked, len(settings), 1)


def best_hqdn3d(clean: Array, noisy: Array) -> Array:
    """At the spatial and temporal strengths that suit this very clip best, to within 10%."""
    level = 255 * 10 ** (-psnr(clean, noisy) / 20)

    def strengths(place: tuple[int, int]) -> tuple[float, ...]:
        return tuple(2.2 * level * 1.1**steps for steps in place)

    best, quality = (0, 0), dict[tuple[int, int], float]()
    for stride in (4, 1):
        moves = ((0, 0), (stride, 0), (-stride, 0), (0, stride), (0, -stride))
        while new := sorted({(best[0] + a, best[1] + b) for a, b in moves} - quality.keys()):
            for place, clip in zip(new, _hqdn3d(noisy[:, :1], [*map(strengths, new)]), strict=True):
                quality[place] = psnr(clean, clip)
            best = max(quality, key=quality.__getitem__)
    return np.concatenate([_hqdn3d(x, [strengths(best)])[0] for x in np.split(noisy, 3, 1)], 1)


def _as_rgb(clip: Array) -> Array:
    return pixels.Converter().recoloured(clip[len(clip) // 2], _COLOUR, RGB).transpose(1, 2, 0)


def _case(name: str, metric: str, clean: Array, versions: dict[str, Array]) -> Case:
    if versions["output"].shape != clean.shape:
        raise HoplineError("this graph changes the frames' size or count.\nScore another.")
    scores = {version: {metric: psnr(clean, clip)} for version, clip in versions.items()}
    samples = {key: _as_rgb(clip) for key, clip in ({"reference": clean} | versions).items()}
    return Case(name, scores, samples, None)


def denoised(
    graph: Graph, name: str, clean: Array, metric: str, camera: Camera, backend: str
) -> Case:
    cut = len(clean) * 2 // 3
    if metric == _CLOSELY_WATCHED:
        clean = np.concatenate([clean[:cut], clean[cut:, :, ::-1]])
    versions = {"input": (given := recorded(clean, camera))}
    if camera.level:
        versions["hqdn3d"] = best_hqdn3d(clean, given)
    versions["output"] = streamed(graph, given, backend)
    case = _case(f"{name}, {HEADINGS[metric]}", metric, clean, versions)
    if metric == _CLOSELY_WATCHED:
        after = slice(cut, cut + _FRAMES_AFTER_CUT)
        for version, clip in versions.items():
            case.scores[version] |= in_time(clean[:cut], clip[:cut])
            case.scores[version]["psnr_cut"] = psnr(clean[after], clip[after])
            case.scores[version]["ssim"] = ssim(clean, clip)
    if not camera.level:
        del case.scores["input"]  # it has no error at all
    return case


def cases(
    graph: Graph, folder: Path, backend: str, cameras: Mapping[str, Camera] = CAMERAS
) -> Iterator[Case]:
    """A graph that doubles the size gets area-shrunk frames. Any other gets each camera's."""
    if getattr(graph.definition.nodes[graph.inputs[0]].node, "colour", "") != "native":
        raise HoplineError("video is scored in YCbCr.\nGive its video_in:  colour: native")
    kinds = {type(declared.node).__name__ for declared in graph.definition.nodes.values()}
    for path in video_files(folder):
        name, clean = str(path.relative_to(folder)), read_clip(path)
        if "Upscale" in kinds:
            given = halved(clean)
            versions = {"input": given.repeat(2, 2).repeat(2, 3), "Lanczos": lanczos(given)}
            yield _case(name, "psnr", clean, versions | {"output": streamed(graph, given, backend)})
        else:
            yield from (denoised(graph, name, clean, *each, backend) for each in cameras.items())
