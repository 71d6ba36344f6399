"""A graph's frames to one video track's packets."""

from __future__ import annotations

import os
import warnings
from fractions import Fraction
from typing import Any

from hopline.errors import HoplineWarning
from hopline.graph.spec import RGB, Spec
from hopline.media import colours, light_levels, pixels, placement
from hopline.media.formats import PICTURE_CODECS, Destination
from hopline.media.picture_choice import PictureChoice
from hopline.media.picture_decoder import PictureDecoder
from hopline.media.pixel_formats import Storage
from hopline.media.timeline import SteadyRate, Timed

_FINE_TICK, _FINEST_MPEG4_TICK = Fraction(1, 90000), Fraction(1, 60000)
_BT2020_PRIMARIES = 9
_BIT_RATE_MARGIN = 1.1  # a single pass tends to fall short of its target
# At a noisy file's bit rate, x264 takes longer over denoised frames than the denoiser does. These
# options halve that time, and with a tenth more bits they are as faithful.
_AMPLE_BITS_PER_PIXEL, _QUICK_MARGIN = 0.5, 1.1
_QUICK_H264 = {"preset": "superfast", "coder": "cavlc"}
_LEAST_BIT_RATE = 10_000
_PRORES_TAGS = ("apco", "apcs", "apcn", "apch", "ap4h", "ap4x")  # in the order of its profiles
_PARAMETER_OPTIONS = {"h264": "x264-params", "hevc": "x265-params", "av1": "svtav1-params"}


class PictureEncoder:
    """Encodes one track. Frames keep their times, and `like`'s depth, transparency and colour."""

    def __init__(
        self,
        container: Any,
        to: Destination,
        spec: Spec,
        like: PictureDecoder | None,
        is_unchanged: bool,
    ) -> None:
        self._to, self._spec, self._like = to, spec, like
        self._choice = choice = PictureChoice(to, spec, like, is_unchanged)
        self._storage, self._converter = Storage.of(choice.layout), pixels.Converter()
        self._given = spec.colour or RGB
        self._colour = self._chosen_colour()
        was_subsampled = like is not None and like.storage.chroma_step != (1, 1)
        self._was_repeated = spec.in_planes or (was_subsampled and self._given != RGB)
        """Whether the chroma that it gets stands where the input's stood, each sample repeated."""
        takes_any_size = choice.codec in ("ffv1", "raw", "vp8", "vp9", "mjpeg")
        self._multiples = (1, 1) if takes_any_size else self._storage.chroma_step
        if choice.codec == "prores":
            self._multiples = (2, 1)
        width, height = (n + -n % step for n, step in zip(spec.size, self._multiples, strict=True))
        if (width, height) != spec.size:
            message = f"{choice.codec} needs even sides, so {to.name} repeats an edge"
            warnings.warn(f"{message}: {width}×{height}", HoplineWarning, stacklevel=2)
        os.environ.setdefault("SVT_LOG", "1")  # it prints a page of settings otherwise
        self._steady = SteadyRate(spec.rate) if choice.codec == "raw" else None  # it has no stamps
        self._tick = 1 / spec.rate if self._steady else self._finest_tick()
        self._last, self._length = -(2**62), max(round(1 / spec.rate / self._tick), 1)
        self.stream = self._add_stream(container)
        context = self.stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, choice.layout
        context.time_base = self.stream.time_base = self._tick
        context.colorspace, context.color_range = colours.tags_of(self._colour)
        context.framerate, context.sample_aspect_ratio = spec.rate, spec.pixel_aspect
        context.thread_type = "SLICE" if to.is_live else "AUTO"
        context.options = self._options()
        if like:
            context.color_primaries, context.color_trc = like.primaries, like.transfer
        if to.is_live:  # a viewer who joins waits for the next key frame
            context.gop_size = max(round(spec.rate), 1)
        context.open()

    def _chosen_colour(self) -> str:
        if self._storage.chroma == RGB:
            return RGB
        like, usual = self._like, colours.usual_colour(*self._spec.size)
        usual = "bt2020" if like and like.primaries == _BT2020_PRIMARIES else usual
        colour = next(x for x in (self._given, like.own_colour if like else RGB, usual) if x != RGB)
        if self._choice.codec == "mjpeg":
            return "bt601-full"
        has_full_range = PICTURE_CODECS[self._choice.codec].has_full_range
        return colour if has_full_range else colour.removesuffix("-full")

    def _finest_tick(self) -> Fraction:
        like, rate = self._like, self._spec.rate
        if self._choice.codec == "mpeg4":
            return _FINEST_MPEG4_TICK
        if like and like.tick and like.spec.rate == rate and like.tick <= Fraction(1, 600):
            return like.tick
        return _FINE_TICK if (1 / rate / _FINE_TICK).denominator == 1 else 1 / rate / 1000

    def _add_stream(self, container: Any) -> Any:
        like, (codec, layout) = self._like, (self._choice.codec, self._choice.layout)
        is_like = like and like.codec == codec and codec not in light_levels.CARRYING_CODECS
        if like and like.light_levels and is_like:
            # A template is the only way that PyAV has to give a container the light levels.
            stream = container.add_stream_from_template(like.stream, opaque=False)
            stream.set_display_rotation(0)
            context = stream.codec_context
            context.extradata, context.bit_rate, context.field_order = None, 0, 0
            return stream
        is_rgb_h264 = (codec, layout) == ("h264", "bgr0")
        return container.add_stream("libx264rgb" if is_rgb_h264 else PICTURE_CODECS[codec].encoder)

    def _options(self) -> dict[str, str]:
        like, name, codec = self._like, self._choice.codec, PICTURE_CODECS[self._choice.codec]
        options = {**codec.options, **self._quality_options()}
        if self._to.is_live:
            options |= codec.live_options
        if self._storage.chroma_step != (1, 1):
            siting = like.chroma_siting if like and self._was_repeated else "left"
            options["chroma_sample_location"] = self._spec.chroma_siting or siting
        if name in _PARAMETER_OPTIONS:
            parameters = ["log-level=none"] if name == "hevc" else []
            parameters += like.light_levels.parameters(name) if like and like.light_levels else []
            option = _PARAMETER_OPTIONS[name]
            parameters += [options[option]] if option in options else []
            options |= {option: ":".join(parameters)} if parameters else {}
        if name == "hevc" and self._to.form.container in ("mp4", "mov"):
            self.stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
        if name == "mpeg2video":
            options["strict"] = "experimental"  # for frame rates that broadcasting does not use
        return options

    def _quality_options(self) -> dict[str, str]:
        choice, asked = self._choice, self._to.encoding.quality
        codec = PICTURE_CODECS[choice.codec]
        if choice.is_lossless:
            return dict(codec.lossless_options or {})
        if codec.coarsest is None:
            return {"profile": self._profile()}
        matched = self._matching_bit_rate()
        if not matched and codec.quality is not None:
            return {"crf": str(codec.quality if asked is None else asked), "b": "0"}
        pixel_rate = _pixel_rate(self._spec)
        bit_rate, options = matched or pixel_rate / 4, {}
        is_ample = self._to.is_denoised and bit_rate > _AMPLE_BITS_PER_PIXEL * pixel_rate
        if choice.codec == "h264" and is_ample:
            bit_rate, options = bit_rate * _QUICK_MARGIN, dict(_QUICK_H264)
        target = str(max(round(bit_rate), _LEAST_BIT_RATE))
        # x264 counts its quantisers from a finer one at 10 bits.
        coarsest = codec.coarsest + (6 * (self._storage.bits - 8) if choice.codec == "h264" else 0)
        options |= {"b": target, "bt": target, "qmax": str(coarsest)}
        if choice.codec in ("vp8", "vp9"):  # libvpx spends far less, unless the rate is constant
            options |= {"minrate": target, "maxrate": target, "qmin": "0"}
        return options

    def _matching_bit_rate(self) -> float | None:
        """The one that keeps the input's quality, where the output is to take after the input."""
        like, to = self._like, self._to
        if not like or not to.is_like_input or to.is_live or to.encoding.quality is not None:
            return None
        if not like.bit_rate or like.is_lossless:
            return None
        # A smaller or slower picture needs fewer bits for the same quality.
        share = min(_pixel_rate(self._spec) / _pixel_rate(like.spec), 1)
        return like.bit_rate * share * _BIT_RATE_MARGIN

    def _profile(self) -> str:
        """ProRes and DNxHR have a fixed bit rate for each profile."""
        is_444 = self._storage.chroma_step == (1, 1)
        if self._choice.codec == "dnxhd":
            return "dnxhr_444" if is_444 else "dnxhr_hq" if self._storage.bits == 8 else "dnxhr_hqx"
        tag = self._like.stream.codec_context.codec_tag if self._like else ""
        profile = _PRORES_TAGS.index(tag) if tag in _PRORES_TAGS else _PRORES_TAGS.index("apch")
        return str(max(profile, _PRORES_TAGS.index("ap4h")) if is_444 else profile)

    def encode(self, item: Timed) -> list[Any]:
        packets = []
        for each in self._steady(item) if self._steady else [item]:
            frame = self._frame(each)
            if self._like:  # ProRes and PNG take these from each frame
                frame.color_primaries, frame.color_trc = self._like.primaries, self._like.transfer
            self._last = max(round(each.seconds / self._tick), self._last + 1)
            frame.pts, frame.time_base = self._last, self._tick
            packets += self.stream.encode(frame)
        return self._lasting(packets)

    def _frame(self, item: Timed) -> Any:
        array, matte, layout = item.data, item.matte, self._choice.layout
        if self._spec.in_planes:
            if (layout, self._colour) == ("yuv420p", self._given):
                return pixels.unpacked(array, self._spec)
            array = pixels.repeated_from_planes(array, self._spec)
        array = placement.padded_to_multiple(array, *self._multiples)
        if matte is not None:
            matte = placement.padded_to_multiple(matte, *self._multiples)
        return self._converter.to_frame(
            array, self._given, layout, self._colour, matte, self._was_repeated
        )

    def _lasting(self, packets: list[Any]) -> list[Any]:
        """Without a duration, a file's last frame would be cut off."""
        for packet in packets:
            packet.duration = packet.duration or self._length
        return packets

    def flush(self) -> list[Any]:
        return self._lasting(self.stream.encode(None))


def _pixel_rate(spec: Spec) -> float:
    return float(spec.size[0] * spec.size[1] * spec.rate)
