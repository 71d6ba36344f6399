"""What HDR video says of the display that it was graded on, and of its own brightest light."""

from __future__ import annotations

import struct
from fractions import Fraction
from typing import Any, NamedTuple

# FFmpeg's AVMasteringDisplayMetadata: ten fractions, and whether primaries and luminance are known.
_MASTERING = struct.Struct("20i2i")
_CONTENT = struct.Struct("2I")
CARRYING_CODECS = ("h264", "hevc", "av1")
"""These store light levels in the stream itself. With others, only the container can."""


class LightLevels(NamedTuple):
    display: tuple[Fraction, ...] | None
    """x and y of red, green, blue and white, then the least and the most cd/m²."""
    content: tuple[int, ...] | None
    """The brightest pixel and the brightest frame's average, in cd/m²."""

    @staticmethod
    def of(frame: Any) -> LightLevels | None:
        display = content = None
        if (found := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
            numbers = _MASTERING.unpack_from(bytes(found))
            display = tuple(Fraction(numbers[at], numbers[at + 1] or 1) for at in range(0, 20, 2))
        if (found := frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
            content = _CONTENT.unpack_from(bytes(found))
        return LightLevels(display, content) if display or content else None

    def parameters(self, codec: str) -> list[str]:
        """As x264, x265 and SVT-AV1 each want them in their own parameter strings."""
        display_name, content_name = {
            "h264": ("mastering-display", "cll"),
            "hevc": ("master-display", "max-cll"),
            "av1": ("mastering-display", "content-light"),
        }[codec]
        found = []
        if self.display:
            numbers: list[Any] = [f"{float(x):.5f}" for x in self.display]
            if codec != "av1":
                numbers = [round(x * 50_000) for x in self.display[:8]]
                numbers += [round(x * 10_000) for x in self.display[8:]]
            form = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})"
            found.append(f"{display_name}={form.format(*numbers)}")
        if self.content:
            found.append("{}={},{}".format(content_name, *self.content))
        return found
