"""Chooses a codec and a pixel format that keep what the input had, or refuses."""

from __future__ import annotations

import av

from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.media import light_levels
from hopline.media.formats import PICTURE_CODECS, Destination
from hopline.media.picture_decoder import PictureDecoder
from hopline.media.pixel_formats import GREY, Storage

_PLAYABLE_BITS = 10  # the most that ordinary players decode
_Y4M_FORMATS = [
    *(Storage(bits, x).name for bits in (8, 10, 12, 16) for x in ("420", "422", "444")),
    *("yuv411p", "yuva444p", "gray", "gray10le", "gray12le", "gray16le"),
]
_SMALLEST_SIZE = {"dnxhd": (256, 120), "hevc": (16, 16)}


def _pixel_formats(codec: str) -> list[str]:
    if codec == "raw":
        return _Y4M_FORMATS
    names = [x.name for x in av.Codec(PICTURE_CODECS[codec].encoder, "w").video_formats or ()]
    if codec == "h264":
        names.append("bgr0")  # through libx264rgb
    if codec in ("hevc", "vp9"):  # players know no transparency in HEVC, and in VP9 only this
        names = [
            x for x in names if not Storage.of(x).has_alpha or (codec, x) == ("vp9", "yuva420p")
        ]
    return [name for name in names if name.startswith("yuvj") == (codec == "mjpeg")]


class PictureChoice:
    """The codec and pixel format of one track."""

    def __init__(
        self, to: Destination, spec: Spec, like: PictureDecoder | None, is_unchanged: bool
    ) -> None:
        self._to, self._spec, self._like, self._is_unchanged = to, spec, like, is_unchanged
        self._kept = like if to.is_like_input else None
        """The input's track, if the output is to keep its codec."""
        self._stays_lossless = bool(
            self._kept and not to.encoding.asks_for("video") and self._kept.is_lossless
        )
        candidates = self._candidates()
        self.codec = min(candidates, key=self._shortfalls)
        self.layout = self._wanted(self.codec).nearest(_pixel_formats(self.codec))
        self.is_lossless = self._stays_lossless or PICTURE_CODECS[self.codec].is_always_lossless
        self._refuse_losses()

    def _candidates(self) -> list[str]:
        """Best first."""
        names, like = self._to.codecs("video"), self._like
        if self._to.encoding.quality is not None:
            if not (rated := [x for x in names if PICTURE_CODECS[x].quality is not None]):
                how = "is lossless" if PICTURE_CODECS[names[0]].is_always_lossless else "is fixed"
                raise HoplineError(
                    f"{names[0]} {how}, and has no quality.\nRemove the quality option."
                )
            names = rated
        if self._stays_lossless:
            names = [x for x in names if PICTURE_CODECS[x].lossless_options is not None]

        def rank(name: str) -> tuple[bool, ...]:
            least_width, least_height = _SMALLEST_SIZE.get(name, (1, 1))
            return (
                self._spec.size[0] < least_width or self._spec.size[1] < least_height,
                not (self._kept and name == self._kept.codec),
                self._stays_lossless and not PICTURE_CODECS[name].is_always_lossless,
                # Few players decode H.264 of 10 bits, and nearly all decode HEVC of 10.
                bool(like and self._spec.dtype != "uint8" and name != "hevc"),
            )

        return sorted(names, key=rank)

    def _wanted(self, codec: str) -> Storage:
        like, is_lossless = self._like, PICTURE_CODECS[codec].is_always_lossless
        if not like:
            return Storage(8, "444" if is_lossless else "420")
        bits, chroma, has_alpha = like.storage
        bits = 8 if self._spec.dtype == "uint8" else max(bits, _PLAYABLE_BITS)
        if chroma == GREY and not self._is_unchanged:
            chroma = "420"
        if is_lossless or self._stays_lossless:
            chroma = "444" if self._spec.colour == RGB and chroma != RGB else chroma
        elif codec == "prores":  # its decoder gives 12 bits for 4444, and its encoder takes 10
            bits, chroma = min(bits, _PLAYABLE_BITS), "444" if chroma == RGB else chroma
        elif not self._kept:
            bits, chroma = min(bits, _PLAYABLE_BITS), "420"
        # An alpha channel that is all opaque stays only where the codec does.
        has_alpha &= like.is_transparent or bool(self._kept and codec == like.codec)
        return Storage(bits, chroma, has_alpha and self._to.form.has_alpha)

    def _shortfalls(self, codec: str) -> tuple[bool, bool, bool, bool]:
        """Whether it would lose transparency, depth, light levels, and colour detail."""
        wanted, like = self._wanted(codec), self._like
        given = Storage.of(wanted.nearest(_pixel_formats(codec)))
        carries_levels = (
            codec in light_levels.CARRYING_CODECS
            or codec == "raw"  # the format has no place for them
            or bool(like and codec == like.codec)
        )
        return (
            wanted.has_alpha > given.has_alpha,
            wanted.bits > given.bits,
            bool(like and like.light_levels and not carries_levels),
            bool(self._kept) and not given.holds_exactly(wanted),
        )

    def _refuse_losses(self) -> None:
        to, what = self._to, f"{self.codec} in {self._to.name}"
        loses_alpha, loses_depth, loses_levels, _ = self._shortfalls(self.codec)
        if self._kept and self._kept.has_closed_captions:
            problem = "the video has closed captions, which encoding it again would lose"
            to.encoding.refuse_unless_allowed("tracks", problem, "Extract them first")
        if self._like and self._like.needs_dolby_vision:
            problem = "the video is Dolby Vision profile 5, and would come out in wrong colours"
            to.encoding.refuse_unless_allowed("depth", problem, "Convert it to HDR10 first")
        if loses_alpha:
            problem = f"{what} cannot hold the video's transparency"
            to.encoding.refuse_unless_allowed("transparency", problem, "Remove the codec option")
        if loses_depth or loses_levels:
            lost = f"{self._wanted(self.codec).bits} bits" if loses_depth else "HDR light levels"
            problem = f"{what} cannot hold the video's {lost}"
            to.encoding.refuse_unless_allowed(
                "depth", problem, "Write a .mkv, without the codec option"
            )
