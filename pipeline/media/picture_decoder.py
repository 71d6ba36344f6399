"""One video track's packets to a graph's frames: upright, progressive, and all of one size."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from hopline.graph.spec import RGB, Spec
from hopline.media import colours, pixels, placement
from hopline.media.decoder import Decoder
from hopline.media.light_levels import LightLevels
from hopline.media.pixel_formats import Storage
from hopline.media.survey import PictureForm, Survey, coded_aspect
from hopline.media.timeline import Timed, exact

_FIELD_TICK = Fraction(1, 360_000)  # on which the fields of every usual rate fall exactly
_DOLBY_VISION_TAGS = ("dvh1", "dvhe", "dav1")
_DOLBY_VISION_SIDE_DATA = ("DOVI_RPU_BUFFER", "DOVI_METADATA")
_UNSPECIFIED_MATRIX, _IPT_MATRIX = 2, 15


class _Deinterlacer:
    """Gives a frame for each field, with that field's own lines as they were."""

    def __init__(self, frame: Any, frame_rate: Fraction) -> None:
        self.form, self._period = _form_of(frame), 1 / frame_rate
        self._graph: Any = av.filter.Graph()
        source = self._graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            time_base=str(_FIELD_TICK),
            frame_rate=str(frame_rate),
            colorspace=str(int(frame.colorspace)),
            range=str(int(frame.color_range)),
        )
        fields = self._graph.add("bwdif", mode="send_field", deint="interlaced")
        self._graph.link_nodes(source, fields, self._graph.add("buffersink")).configure()
        self._last = Fraction(0)

    def push(self, frame: Any, seconds: Fraction) -> list[tuple[Any, Fraction]]:
        frame.pts, frame.time_base, self._last = round(seconds / _FIELD_TICK), _FIELD_TICK, seconds
        self._graph.push(frame)
        return self._ready()

    def flush(self) -> list[tuple[Any, Fraction]]:
        self._graph.push(None)
        fields = self._ready()
        # The filter times the last field by the frame before, which a single frame lacks.
        return fields[:1] + [(frame, self._last + self._period / 2) for frame, _ in fields[1:]]

    def _ready(self) -> list[tuple[Any, Fraction]]:
        fields = []
        with contextlib.suppress(av.error.BlockingIOError, av.error.EOFError):
            while frame := self._graph.pull():
                fields.append((frame, frame.pts * _FIELD_TICK / 2))
        return fields


def _form_of(frame: Any) -> tuple[Any, ...]:
    return frame.width, frame.height, frame.format.name


def _needs_dolby_vision(stream: Any, frame: Any) -> bool:
    """Profile 5 stores colours that only its metadata can turn into a picture.

    The other profiles have an ordinary picture beneath, and name its matrix.
    """
    has_metadata = any(frame.side_data.get(x) is not None for x in _DOLBY_VISION_SIDE_DATA)
    is_dolby = has_metadata or stream.codec_context.codec_tag in _DOLBY_VISION_TAGS
    matrix = int(frame.colorspace)
    return matrix == _IPT_MATRIX or (is_dolby and matrix == _UNSPECIFIED_MATRIX)


def _frame_rate(stream: Any) -> Fraction:
    guessed, average = exact(stream.guessed_rate), exact(stream.average_rate)
    # Uneven stamps make the guess as fine as their grid.
    is_plausible = guessed and guessed <= 240 and (not average or guessed < 1.9 * average)
    rate = guessed if is_plausible else average or guessed
    return min(rate or Fraction(25), Fraction(1000))


class PictureDecoder(Decoder):
    """Turns one video track's packets into upright frames of one size.

    Its first frame is decoded before there is a plan, so frames stay FFmpeg's until `converted`.
    Until then, `spec` may be set to `spec_in_planes`.
    """

    def __init__(
        self,
        stream: Any,
        survey: Survey | None,
        as_rgb: bool,
        keeps_depth: bool,
        is_live: bool,
        start: Fraction,
    ) -> None:
        """`start` is the time of the first frame, if the stream has no stamps."""
        super().__init__(stream, survey)
        self.start = self.end = start
        # AVI stores no times of display. For these codecs FFmpeg guesses them, late or out of
        # order, so the frames take the packets' own times in turn.
        is_avi = stream.container.format.name == "avi"
        self._has_guessed_times = is_avi and self.codec in ("h264", "hevc")
        self._packet_times = deque[Fraction]()
        self._as_rgb, self._keeps_depth, self._converter = as_rgb, keeps_depth, pixels.Converter()
        context = stream.codec_context
        if context.width and context.height:  # before a frame of that size is allocated
            Spec.video(1, context.width, context.height)
        context.thread_type = "SLICE" if is_live else "AUTO"  # frame threads hold frames back
        self.tick, self._rate = exact(stream.time_base), _frame_rate(stream)
        stated, coded = exact(stream.sample_aspect_ratio), exact(context.sample_aspect_ratio)
        self._container_aspect = stated if stated != coded else None
        self._deinterlacer: _Deinterlacer | None = None
        # WebM keeps transparency beside the picture, where only libvpx looks for it.
        self._alpha_decoder: Any = None
        if {k.lower(): x for k, x in stream.metadata.items()}.get("alpha_mode") == "1":
            name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(self.codec)
            self._alpha_decoder = name and av.CodecContext.create(name, "r")

    def _frames(self, packet: Any) -> Any:
        if not packet.size and packet.pts is not None:  # so Theora says that a frame is repeated
            return []
        frames = (self._alpha_decoder or packet.stream.codec_context).decode(packet)
        if self._has_guessed_times and packet.dts is not None:
            self._packet_times.append(packet.dts * exact(packet.time_base))
        return frames

    def _form(self, width: int, height: int, aspect: Fraction) -> PictureForm:
        return PictureForm(width, height, self._container_aspect or aspect)

    def _describe(self, frame: Any, form: PictureForm) -> None:
        """A film whose size changes is given at its largest, so that no part loses detail."""
        later = [self._form(*x) for x in self._survey.picture_forms] if self._survey else []
        self._whole = max([form, *later], key=lambda each: each.width * each.height)
        self._matrix, self.own_colour = placement.display_matrix(frame), colours.colour_of(frame)
        self.storage = Storage.of(frame.format.name)
        self.chroma_siting = pixels.chroma_siting(frame)
        self.primaries, self.transfer = frame.color_primaries, frame.color_trc
        self.has_closed_captions = frame.side_data.get("A53_CC") is not None
        self.needs_dolby_vision = _needs_dolby_vision(self.stream, frame)
        self.light_levels = LightLevels.of(frame)
        self.is_transparent = self.storage.has_alpha and bool(
            self._alpha_decoder or not self._survey or self._survey.is_transparent
        )
        width, height, aspect = self._whole
        if not self._matrix[0]:  # it is turned on its side
            width, height, aspect = height, width, 1 / aspect
        rate = self._rate * 2 if frame.interlaced_frame else self._rate
        spec = Spec.video(rate, width, height, RGB if self._as_rgb else self.own_colour)
        is_deep = self._keeps_depth and self.storage.bits > 8
        self.spec = spec.but(pixel_aspect=aspect, dtype="float32" if is_deep else "uint8")
        self.is_ready = True

    @property
    def spec_in_planes(self) -> Spec | None:
        """None unless that form holds all that the track has."""
        width, height = self.spec.size
        if self.storage[:2] != (8, "420") or width % 2 or height % 2:
            return None
        return self.spec.but(colour=self.own_colour).as_planes(self.chroma_siting)

    def _take(self, frame: Any, seconds: Fraction | None, context: Any) -> Iterator[Timed]:
        if self._packet_times:
            seconds = self._packet_times.popleft()
        seconds = self.end if seconds is None else seconds
        form = self._form(frame.width, frame.height, coded_aspect(context))
        if not self.is_ready:
            self._describe(frame, form)
            self.start = seconds
        if frame.is_corrupt:
            self.damage.append(seconds)
        self.end = seconds + 1 / self._rate
        if self._deinterlacer and self._deinterlacer.form != _form_of(frame):
            yield from self.flush()
        self._current = form
        if frame.interlaced_frame and not self._deinterlacer:
            self._deinterlacer = _Deinterlacer(frame, self._rate)
        whole = (
            self._deinterlacer.push(frame, seconds) if self._deinterlacer else [(frame, seconds)]
        )
        yield from (self._timed(*each) for each in whole)

    def flush(self) -> Iterator[Timed]:
        deinterlacer, self._deinterlacer = self._deinterlacer, None
        yield from (self._timed(*each) for each in (deinterlacer.flush() if deinterlacer else ()))

    def _fitting_size(self) -> tuple[int, int]:
        """The largest size within the spec's at which the current frames keep their shape."""
        now, (width, height, aspect) = self._current, self._whole
        if now == self._whole:
            return width, height
        shape = now.width * now.pixel_aspect / now.height / aspect
        fitted = min(round(height * shape), width), min(round(width / shape), height)
        is_nearly_whole = fitted[0] > 0.98 * width and fitted[1] > 0.98 * height
        return (width, height) if is_nearly_whole else (max(fitted[0], 1), max(fitted[1], 1))

    def _timed(self, frame: Any, seconds: Fraction) -> Timed:
        return Timed("video", (frame, self._fitting_size()), seconds)

    def converted(self, item: Timed) -> Timed:
        (frame, size), whole = item.data, (self._whole.width, self._whole.height)
        colour, dtype = self.spec.colour or RGB, self.spec.dtype
        if self.spec.in_planes and size == whole and self._matrix == placement.UNTURNED:
            array = self._converter.to_planes(frame, colour, size)
        else:
            array = self._converter.to_array(frame, colour, size, is_deep=dtype != "uint8")
            if size != whole:
                array = placement.centred(array, whole, colours.black(colour, dtype))
            array = placement.upright(array, self._matrix)
            array = pixels.averaged_to_planes(array, self.spec) if self.spec.in_planes else array
        matte = None
        if self.is_transparent:
            matte = placement.centred(self._converter.matte_of(frame, size), whole, 0)
            matte = placement.upright(matte, self._matrix)
        return item._replace(data=array, matte=matte)
