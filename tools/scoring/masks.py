"""How much a person's mask flickers and lags, beside the segmenter's own that it was made from.

Neither needs a true mask, so any clip of a person will do.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.graph.definition import Declared
from hopline.graph.spec import Spec
from hopline.media import clips, pixels, placement
from hopline.program.value import Array
from hopline.tools.scoring.case import Case, Scores
from hopline.tools.train.corpus import video_files

_MOST_FRAMES, _LONGER_SIDE = 300, 256
_SHIFTS = range(-2, 6)  # frames. A lag beyond them is reported as the nearest
_STILL = 3 / 255


def flicker(masks: Array) -> float:
    """What a mask gains in one frame and loses in the next, or the reverse, in ‰ of the frame.

    A person who moves changes each pixel in one direction only, which counts for nothing.
    """
    changes = np.diff(masks, axis=0)
    there, back = changes[:-1], changes[1:]
    return 1000 * float(np.where(there * back < 0, np.minimum(abs(there), abs(back)), 0).mean())


def change_where_still(masks: Array, brightness: Array) -> float:
    """From frame to frame, at pixels around which the picture stays the same. In ‰ of the frame."""
    moves = np.pad(abs(np.diff(brightness, axis=0)) > _STILL, [(0, 0), (1, 1), (1, 1)])
    moves = moves[:, :-2] | moves[:, 1:-1] | moves[:, 2:]
    moves = moves[..., :-2] | moves[..., 1:-1] | moves[..., 2:]
    return 1000 * float((abs(np.diff(masks, axis=0)) * ~moves).mean())


def lag(masks: Array, reference: Array) -> float:
    """The delay in frames that fits `reference` best to `masks`, as the low point of a parabola."""
    start, end = _SHIFTS[-1], len(masks) + _SHIFTS[0]
    rim = np.hypot(*np.gradient(masks[start:end] + reference[start:end], axis=(1, 2))).ravel()
    rim /= max(np.linalg.norm(rim), 1e-9)

    def error(shift: int) -> float:
        """A mask that is only narrower all round is not late, so that part is left out."""
        difference = (masks[start:end] - reference[start - shift : end - shift]).ravel()
        return float(np.square(difference - (difference @ rim) * rim).sum())

    errors = [error(shift) for shift in _SHIFTS]
    best = int(np.argmin(errors))
    if best in (0, len(errors) - 1):
        return float(_SHIFTS[best]) if np.ptp(errors) else 0.0
    before, least, after = errors[best - 1 : best + 2]
    return float(_SHIFTS[best] + (before - after) / (2 * (before + after - 2 * least)))


class _Collector:
    """A tap that keeps each frame of a mask, all at one small size."""

    def __init__(self, node: str, size: tuple[int, int]) -> None:
        self.node, self._size, self.frames = node, size, list[Array]()

    def open(self, spec: Spec) -> None: ...

    def put(self, steps: Array) -> None:
        for frame in np.moveaxis(steps.reshape(steps.shape[-3:]), -1, 0):
            plane = Image.fromarray(frame.astype(np.float32).clip(0, 1))
            self.frames.append(np.asarray(plane.resize(self._size, Image.Resampling.BILINEAR)))

    def close(self) -> None: ...


def background_node(graph: Graph) -> Declared | None:
    return next((x for x in graph.definition.nodes.values() if x.type == "background"), None)


def scored(graph: Graph, name: str, frames: Iterable[Array], backend: str = "auto") -> Case:
    """`frames` are RGB bytes of (height, width, 3)."""
    node, frames = background_node(graph), iter(frames)
    assert node
    first_frames = list(itertools.islice(frames, len(_SHIFTS) + 2))
    if len(first_frames) < len(_SHIFTS) + 2:
        raise HoplineError(f"{name} has under {len(_SHIFTS) + 2} frames.\nRemove it.")
    height, width, _ = first_frames[0].shape
    scale = min(_LONGER_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    given, made = _Collector(str(node.sources["mask"]), size), _Collector(f"{node.name}.mask", size)
    brightness = _Collector("", size)
    with graph.open(30, size=(width, height), backend=backend, taps=[given, made]) as stream:
        for frame in itertools.chain(first_frames, frames):
            output = stream.push(frame[None])
            brightness.put(frame[None, ..., 1:2] / np.float32(255))  # green stands for it
        output = np.concatenate([output, stream.flush()])
    masks = {"segmenter": np.stack(given.frames), "output": np.stack(made.frames)}
    greys = np.stack(brightness.frames)
    scores: Scores = {
        version: {"flicker": flicker(x), "still_change": change_where_still(x, greys)}
        for version, x in masks.items()
    }
    scores["output"]["lag"] = lag(masks["output"], masks["segmenter"])
    return Case(name, scores, {"input": frame, "output": output[-1]}, None)


def upright_frames(path: Path) -> Iterator[Array]:
    converter, size = pixels.Converter(), None
    for frame in itertools.islice(clips.decoded_frames(path), _MOST_FRAMES):
        size = size or (frame.width, frame.height)
        planes = np.moveaxis(converter.to_rgb(frame, size), -1, 0)
        yield np.moveaxis(placement.upright(planes, placement.display_matrix(frame)), 0, -1)


def cases(graph: Graph, folder: Path, backend: str) -> Iterator[Case]:
    for path in video_files(folder):
        yield scored(graph, str(path.relative_to(folder)), upright_frames(path), backend)
