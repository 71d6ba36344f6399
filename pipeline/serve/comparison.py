"""Puts an uploaded file and its result into one file that any browser plays.

Before and after lie side by side, in the channels and in the frames. So the page has just one
thing to play and seek, and the two sides, their sound and their pictures cannot drift apart.
"""

from __future__ import annotations

import heapq
import itertools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hopline.api.builder import GraphBuilder
from hopline.errors import HoplineWarning
from hopline.graph.spec import Spec
from hopline.media.formats import LOSSES, Encoding
from hopline.media.reader import MediaReader
from hopline.media.timeline import SteadyRate, Timed
from hopline.media.writer import MediaWriter, destination
from hopline.program.value import Array
from hopline.serve import limits
from hopline.serve.file_job import Outcome, Progress
from hopline.serve.overview import Overview

_MOST_FRAME_RATE = Fraction(60)


class Comparison(NamedTuple):
    """The files for the page, and how to read them."""

    media: Path
    overview: Path | None
    layout: dict[str, Any]


def _resampled(blocks: Iterator[Array], spec: Spec, rate: Fraction) -> Iterator[Array]:
    build = GraphBuilder()
    build.add("audio_out", build.add("resample", build.add("audio_in"), rate=int(rate)))
    with build.build().open(int(spec.rate), spec.channels) as stream:
        yield from map(stream.push, blocks)
        yield stream.flush()


def _paired(before: Iterator[Array], after: Iterator[Array]) -> Iterator[Array]:
    """Blocks with the channels of both, for as long as both last."""
    left, right = next(before, None), next(after, None)
    while left is not None and right is not None:
        if count := min(left.shape[1], right.shape[1]):
            yield np.concatenate([left[:, :count], right[:, :count]])
        left = left[:, count:] if count < left.shape[1] else next(before, None)
        right = right[:, count:] if count < right.shape[1] else next(after, None)


class _Sound:
    """Both sides at the result's rate. Each is stereo if either is, and otherwise mono."""

    def __init__(self, readers: list[MediaReader], seconds: float) -> None:
        self._readers, self._specs = readers, [each.decode_sound() for each in readers]
        self._channels = 2 if any(spec.channels == 2 for spec in self._specs) else 1
        self.spec = Spec.audio(self._specs[1].rate, 2 * self._channels)
        self.overview = Overview(int(self.spec.rate), seconds)

    def _side(self, reader: MediaReader, spec: Spec) -> Iterator[Array]:
        blocks: Iterator[Array] = (item.data for item in reader.items())
        if spec.rate != self.spec.rate:
            blocks = _resampled(blocks, spec, self.spec.rate)
        for block in blocks:
            is_kept = len(block) == self._channels
            yield block if is_kept else block.mean(0, keepdims=True).repeat(self._channels, 0)

    def items(self) -> Iterator[Timed]:
        decoder = self._readers[0].sound
        assert decoder
        seconds = max(decoder.start, Fraction(0))
        for block in _paired(*map(self._side, self._readers, self._specs)):
            block = np.nan_to_num(block).clip(-1, 1)
            self.overview.add(block.reshape(2, self._channels, -1).mean(1))
            yield Timed("audio", block, seconds)
            seconds += block.shape[1] / self.spec.rate


def _shown_size(spec: Spec) -> tuple[int, int]:
    """Its true shape in square pixels, within the studio's largest size, with even sides."""
    width, height = float(spec.size[0] * spec.pixel_aspect), spec.size[1]
    long, short = limits.LARGEST_SHOWN
    scale = min(long / max(width, height), short / min(width, height), 1)
    return 2 * max(round(width * scale / 2), 1), 2 * max(round(height * scale / 2), 1)


class _Pictures:
    """The input on the left, and the result on the right."""

    def __init__(self, readers: list[MediaReader]) -> None:
        self._readers = readers
        specs = [each.decode_pictures(as_rgb=True, keeps_depth=False) for each in readers]
        self.sizes = [_shown_size(spec) for spec in specs]
        widths, heights = zip(*self.sizes, strict=True)
        self.spec = Spec.video(min(specs[1].rate, _MOST_FRAME_RATE), sum(widths), max(heights))

    def _side(self, reader: MediaReader) -> Iterator[Timed]:
        return itertools.chain.from_iterable(map(SteadyRate(self.spec.rate), reader.items()))

    def items(self) -> Iterator[Timed]:
        for pair in zip(*map(self._side, self._readers), strict=False):
            both, left = np.zeros((*self.spec.shape[1:], 3), np.uint8), 0
            for item, (width, height) in zip(pair, self.sizes, strict=True):
                frame = item.data.transpose(1, 2, 0)
                if frame.shape[:2] != (height, width):
                    frame = np.asarray(Image.fromarray(frame).resize((width, height)))
                both[:height, left : left + width] = frame
                left += width
            yield Timed("video", both.transpose(2, 0, 1), pair[0].seconds)


def make(upload: Path, outcome: Outcome) -> Comparison:
    """Where the graph gives only events, the input stands on both sides."""
    folder, layout = upload.parent, dict[str, Any]()
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", HoplineWarning)  # the run itself has given them

        def readers(kind: str) -> list[MediaReader]:
            paths = (upload, outcome.result or upload)
            both = [stack.enter_context(closing(MediaReader(str(path)))) for path in paths]
            return both if all(each.tracks(kind) for each in both) else []

        tracks: dict[str, _Sound | _Pictures] = {}
        sound = None
        if heard := readers("audio"):
            tracks["audio"] = sound = _Sound(heard, outcome.seconds)
            layout["sound"] = {"channels": sound.spec.channels // 2, **sound.overview.layout}
        if outcome.has_pictures and (seen := readers("video")):
            tracks["video"] = pictures = _Pictures(seen)
            layout["sizes"] = pictures.sizes
        media = folder / ("comparison.mp4" if "video" in tracks else "comparison.flac")
        encoding = Encoding(("flac", "h264"), allowed_losses=LOSSES)
        specs = {kind: track.spec for kind, track in tracks.items()}
        writer = MediaWriter(destination(str(media), specs, encoding), specs)
        progress = Progress(folder)
        stack.callback(writer.discard)
        for item in heapq.merge(*(x.items() for x in tracks.values()), key=lambda x: x.seconds):
            writer.write(item)
            progress("", float(item.seconds), outcome.seconds)
        writer.finish()
    if not sound:
        return Comparison(media, None, layout)
    (overview := folder / "overview.bin").write_bytes(sound.overview.levels().tobytes())
    return Comparison(media, overview, layout)
