"""What FFmpeg's pixel formats can hold, and which of an encoder's is nearest to a wanted one."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import av

from hopline.graph.spec import RGB

GREY = "grey"
_CHROMA_STEPS = {
    "444": (1, 1),
    "422": (2, 1),
    "440": (1, 2),
    "420": (2, 2),
    "411": (4, 1),
    "410": (4, 4),
}
# Palettes, floats, interleaved chroma and fewer than 8 bits: we read these, and never write them.
_NOT_WRITTEN = re.compile(r"pal8|mono|^nv|555|f16|f32")


class Storage(NamedTuple):
    """How a format stores its pixels."""

    bits: int = 8
    chroma: str = "420"
    """The subsampling of YCbCr, as 420; or rgb, or grey."""
    has_alpha: bool = False

    @staticmethod
    @functools.cache
    def of(name: str) -> Storage:
        form = av.VideoFormat(name, 16, 16)
        if form.has_palette:
            return Storage(8, RGB, True)
        parts = form.components
        bits, has_alpha = min(max(8, *(x.bits for x in parts)), 16), len(parts) in (2, 4)
        if form.is_rgb or len(parts) < 3:
            return Storage(bits, RGB if form.is_rgb else GREY, has_alpha)
        step = (16 // form.chroma_width(16), 16 // form.chroma_height(16))
        return Storage(bits, next(x for x in _CHROMA_STEPS if _CHROMA_STEPS[x] == step), has_alpha)

    @property
    def chroma_step(self) -> tuple[int, int]:
        """How many pixels across and down share a chroma sample."""
        return _CHROMA_STEPS.get(self.chroma, (1, 1))

    @property
    def dtype(self) -> str:
        return "uint8" if self.bits == 8 else "uint16"

    @property
    def name(self) -> str:
        """Of the planar format that stores exactly this."""
        alpha, depth = "a" if self.has_alpha else "", f"{self.bits}le" if self.bits > 8 else ""
        return f"gbr{alpha}p{depth}" if self.chroma == RGB else f"yuv{alpha}{self.chroma}p{depth}"

    def planar(self) -> Storage:
        """The least that holds this in three or four planes, of those that FFmpeg has."""
        own = self._replace(chroma="444") if self.chroma == GREY else self
        return own if own.name in av.video.format.names else own._replace(bits=16)

    def detail(self) -> float:
        """Chroma samples for each pixel."""
        across, down = self.chroma_step
        return 0 if self.chroma == GREY else 1 / (across * down)

    def holds_exactly(self, other: Storage) -> bool:
        return (
            self.bits >= other.bits
            and self.has_alpha >= other.has_alpha
            and (self.chroma == RGB) == (other.chroma == RGB)
            and self.detail() >= other.detail()
        )

    def nearest(self, names: list[str]) -> str:
        """Transparency counts most, then depth, then colour. Of equals, the smallest is taken."""

        def distance(name: str) -> tuple[float, ...]:
            other = Storage.of(name)
            return (
                self.has_alpha > other.has_alpha,
                max(self.bits - other.bits, 0),
                (self.chroma == RGB) != (other.chroma == RGB),
                max(self.detail() - other.detail(), 0),
                other.has_alpha,
                other.detail(),
                other.chroma != self.chroma,
                other.bits,
            )

        return min((name for name in names if not _NOT_WRITTEN.search(name)), key=distance)
