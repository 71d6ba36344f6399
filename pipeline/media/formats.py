"""The formats and codecs that can be written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hopline.errors import HoplineError, suggest
from hopline.media import targets
from hopline.media.containers import codecs_taken_by


@dataclass(frozen=True)
class SoundCodec:
    encoder: str
    most_channels: int = 8
    bits_per_channel: int = 0  # a second by default, if it is lossy


@dataclass(frozen=True)
class PictureCodec:
    encoder: str
    quality: int | None = None
    """Its default constant rate factor, if it has one."""
    coarsest: int | None = None
    """Where it aims at the input's bit rate instead, the largest quantiser that it may use."""
    options: Mapping[str, str] = field(default_factory=dict)
    live_options: Mapping[str, str] = field(default_factory=dict)
    lossless_options: Mapping[str, str] | None = None
    """Those that make it lossless, if any can."""
    has_full_range: bool = True

    @property
    def is_always_lossless(self) -> bool:
        return self.lossless_options == {}


SOUND_CODECS = {
    "pcm": SoundCodec("pcm", 64),
    "flac": SoundCodec("flac"),
    "alac": SoundCodec("alac"),
    "mp3": SoundCodec("libmp3lame", 2, 96_000),
    "aac": SoundCodec("aac", 8, 96_000),
    "opus": SoundCodec("libopus", 8, 64_000),
    "vorbis": SoundCodec("vorbis", 2, 96_000),
    "mp2": SoundCodec("mp2", 2, 128_000),
    "ac3": SoundCodec("ac3", 6, 96_000),
    "eac3": SoundCodec("eac3", 6, 96_000),
}
_NO_DELAY, _VERY_FAST = {"tune": "zerolatency"}, {"preset": "veryfast"}
_FINEST = {"qmin": "1", "lmin": "118"}  # FFmpeg's own encoders stop at a quantiser of 2 otherwise
_VPX, _REAL_TIME = {"cpu-used": "4"}, {"deadline": "realtime"}
PICTURE_CODECS = {
    "h264": PictureCodec("libx264", 18, 22, _VERY_FAST, _NO_DELAY, {"qp": "0"}),
    "hevc": PictureCodec("libx265", 22, 25, _VERY_FAST, _NO_DELAY, {"x265-params": "lossless=1"}),
    "vp9": PictureCodec(
        "libvpx-vp9", 28, 24, _VPX | {"row-mt": "1"}, _REAL_TIME, {"lossless": "1"}
    ),
    "av1": PictureCodec("libsvtav1", 28, 28, {"preset": "9"}),
    "vp8": PictureCodec("libvpx", None, 16, _VPX | {"auto-alt-ref": "0"}, _REAL_TIME),
    "mpeg2video": PictureCodec("mpeg2video", None, 3, _FINEST, has_full_range=False),
    "mpeg4": PictureCodec("mpeg4", None, 3, _FINEST, has_full_range=False),
    "mjpeg": PictureCodec("mjpeg", None, 3, _FINEST),
    "prores": PictureCodec("prores", has_full_range=False),
    "dnxhd": PictureCodec("dnxhd", has_full_range=False),
    **{name: PictureCodec(name, lossless_options={}) for name in ("ffv1", "qtrle", "png", "v210")},
    "raw": PictureCodec("wrapped_avframe", lossless_options={}),
}


@dataclass(frozen=True)
class Format:
    """A kind of file or stream that can be written, and what it can hold."""

    container: str
    codecs: str
    """Those that it takes, by FFmpeg's names. Of those that can do a job, the first is taken."""
    has_cover: bool = False
    has_tracks: bool = False
    """Whether it holds several tracks of one kind."""
    has_alpha: bool = False
    subtitles: str | None = None
    """The codec that text subtitles are converted to, where they cannot be copied."""

    def own(self, kind: str) -> list[str]:
        known = SOUND_CODECS if kind == "audio" else PICTURE_CODECS
        return [name for name in self.codecs.split() if name in known]

    def can_copy(self, codec: str) -> bool:
        if self.container == "matroska":
            return codec != "rawvideo" and codec in codecs_taken_by("matroska")
        is_plain_pcm = codec.startswith("pcm_") and codec not in ("pcm_bluray", "pcm_dvd")
        return codec in (*self.codecs.split(), self.subtitles) or (
            is_plain_pcm and "pcm" in self.codecs
        )


_MP4_SOUND, _MATROSKA_SOUND = (
    "aac alac flac opus mp3 ac3 eac3",
    "flac pcm alac opus aac mp3 vorbis mp2 ac3 eac3",
)
_MP4 = Format(
    "mp4",
    f"{_MP4_SOUND} h264 hevc av1 vp9 mpeg4 mpeg2video mjpeg dts dvd_subtitle",
    has_cover=True,
    has_tracks=True,
    subtitles="mov_text",
)
_MPEG_TS = Format(
    "mpegts",
    "aac opus mp3 mp2 ac3 eac3 h264 hevc mpeg2video dts dvb_subtitle klv timed_id3",
    has_tracks=True,
)
_AIFF = Format("aiff", "pcm", has_cover=True)
FORMATS = {
    ".wav": Format("wav", "pcm"),
    ".w64": Format("w64", "pcm"),
    ".aiff": _AIFF,
    ".aif": _AIFF,
    ".flac": Format("flac", "flac", has_cover=True),
    ".mp3": Format("mp3", "mp3", has_cover=True),
    ".m4a": Format("mp4", _MP4_SOUND, has_cover=True, has_tracks=True, subtitles="mov_text"),
    ".aac": Format("adts", "aac"),
    ".opus": Format("ogg", "opus", has_tracks=True),
    ".ogg": Format("ogg", "opus flac vorbis", has_tracks=True),
    ".mka": Format("matroska", _MATROSKA_SOUND, has_tracks=True, subtitles="subrip"),
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Format(
        "mov",
        "aac pcm alac mp3 ac3 eac3 h264 hevc prores dnxhd mjpeg mpeg4 mpeg2video qtrle png v210 "
        "dvvideo eia_608",
        has_tracks=True,
        has_alpha=True,
        subtitles="mov_text",
    ),
    ".mkv": Format(
        "matroska",
        f"{_MATROSKA_SOUND} h264 hevc av1 ffv1 vp9 vp8 mpeg4 mpeg2video mjpeg prores",
        has_tracks=True,
        has_alpha=True,
        subtitles="subrip",
    ),
    ".webm": Format(
        "webm", "opus vorbis vp9 av1 vp8", has_tracks=True, has_alpha=True, subtitles="webvtt"
    ),
    ".ts": _MPEG_TS,
    ".y4m": Format("yuv4mpegpipe", "raw", has_alpha=True),
}
_STREAMS = {
    **dict.fromkeys(("udp", "tcp", "srt"), _MPEG_TS),
    "rtp": Format("rtp_mpegts", _MPEG_TS.codecs, has_tracks=True),
    **dict.fromkeys(("rtmp", "rtmps"), Format("flv", "aac h264 mp3")),
    **dict.fromkeys(("rtsp", "rtsps"), Format("rtsp", "aac h264 hevc opus", has_tracks=True)),
}


def format_of(target: str, has_video: bool = False) -> Format:
    """A pipe gets WAV, or Matroska for pictures."""
    if scheme := targets.scheme_of(target):
        return _STREAMS[scheme]
    suffix = Path(target).suffix.lower()
    suffix = (".mkv" if has_video else ".wav") if target == targets.PIPE else suffix
    if suffix not in FORMATS:
        raise HoplineError(
            f"cannot tell a format to write from the name {target}.\n{suggest(suffix, FORMATS)}"
        )
    return FORMATS[suffix]


LOSSES = ("clipping", "depth", "layout", "tracks", "transparency")


def refusal(loss: str, problem: str, fix: str) -> HoplineError:
    return HoplineError(f"{problem}.\n{fix}, or pass allow_loss={loss!r}.")


@dataclass(frozen=True)
class Encoding:
    """What the user asked of the encoders."""

    codecs: tuple[str, ...] = ()
    quality: int | None = None
    bit_rate: int | None = None
    allowed_losses: tuple[str, ...] = ()
    """Of `LOSSES`. Any other that an output would suffer stops the run."""

    def __post_init__(self) -> None:
        known = [*SOUND_CODECS, *PICTURE_CODECS]
        for name in self.codecs:
            if name not in known:
                raise HoplineError(f"there is no codec '{name}'.\n{suggest(name, known)}")
        for name in self.allowed_losses:
            if name not in LOSSES:
                raise HoplineError(f"there is no loss '{name}'.\n{suggest(name, LOSSES)}")

    def codec(self, kind: str) -> str | None:
        return next((x for x in self.codecs if (x in SOUND_CODECS) == (kind == "audio")), None)

    def asks_for(self, kind: str) -> bool:
        setting = self.bit_rate if kind == "audio" else self.quality
        return bool(self.codec(kind)) or setting is not None

    def refuse_unless_allowed(self, loss: str, problem: str, fix: str) -> None:
        if loss not in self.allowed_losses:
            raise refusal(loss, problem, fix)


@dataclass(frozen=True)
class Destination:
    """An output, as its encoders see it."""

    target: str = field(repr=False)  # a URL may hold a secret
    form: Format
    encoding: Encoding
    is_like_input: bool = False
    """Whether it is the same kind of file as the input, and so keeps the input's codecs."""
    is_live: bool = False
    wants_floats: bool = False
    """Whether sound that has no input to take its depth from is stored as floats, not 16 bits."""
    hides_room: bool = False
    """Whether the graph hides the room, so that nothing taken from the input may give it away."""
    is_denoised: bool = False
    """Whether its pictures have lost the noise that the input spent its bits on."""

    @property
    def name(self) -> str:
        """As messages show it."""
        return targets.shown(self.target)

    @property
    def is_network(self) -> bool:
        return bool(targets.scheme_of(self.target))

    def codecs(self, kind: str) -> list[str]:
        """The one that the user asked for, or else all that the format takes."""
        own, asked = self.form.own(kind), self.encoding.codec(kind)
        if not own:
            fix = "Name a .wav or a .mkv." if kind == "audio" else "Name a .mp4, .mkv or .y4m."
            raise HoplineError(f"{self.name} cannot hold {kind}.\n{fix}")
        if asked and asked not in own:
            raise HoplineError(f"{self.name} cannot hold {asked}.\nChoose from: {', '.join(own)}.")
        return [asked] if asked else own
