"""The formats and codecs that can be written."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hopline.errors import HoplineError, suggest
from hopline.nodes.media import targets


@dataclass(frozen=True)
class SoundCodec:
    encoder: str
    most_channels: int = 8
    bits_per_channel: int = 0  # a second, if it is lossy


@dataclass(frozen=True)
class PictureCodec:
    encoder: str
    quality: int | None = None  # its constant rate factor, if it is lossy
    options: tuple[tuple[str, str], ...] = ()
    live_options: tuple[tuple[str, str], ...] = ()


_NO_DELAY = (("tune", "zerolatency"),)
SOUND_CODECS = {
    "pcm": SoundCodec("pcm", 64),
    "flac": SoundCodec("flac"),
    "alac": SoundCodec("alac"),
    "mp3": SoundCodec("libmp3lame", 2, 96_000),
    "aac": SoundCodec("aac", 8, 96_000),
    "opus": SoundCodec("libopus", 8, 64_000),
}
PICTURE_CODECS = {
    "h264": PictureCodec("libx264", 18, (("preset", "veryfast"),), _NO_DELAY),
    "hevc": PictureCodec(
        "libx265", 22, (("preset", "veryfast"), ("x265-params", "log-level=none")), _NO_DELAY
    ),
    "vp9": PictureCodec(
        "libvpx-vp9",
        28,
        (("b", "0"), ("cpu-used", "4"), ("row-mt", "1")),
        (("deadline", "realtime"),),
    ),
    "av1": PictureCodec("libsvtav1", 28, (("preset", "9"),)),
    "ffv1": PictureCodec("ffv1"),
    "raw": PictureCodec("wrapped_avframe"),
}


@dataclass(frozen=True)
class Format:
    container: str
    codecs: str
    """Those that it takes, by FFmpeg's names. The first of each kind is the default."""
    has_cover: bool = False

    def own(self, kind: str) -> list[str]:
        known = SOUND_CODECS if kind == "audio" else PICTURE_CODECS
        return [name for name in self.codecs.split() if name in known]

    def can_copy(self, codec: str) -> bool:
        if self.container == "matroska":
            return codec not in ("rawvideo", "mov_text")
        return codec in self.codecs.split() or (codec.startswith("pcm_") and "pcm" in self.codecs)


_MP4 = Format(
    "mp4", "aac h264 hevc av1 vp9 opus flac mp3 mpeg4 mpeg2video ac3 eac3 alac mov_text", True
)
_MPEG_TS = Format("mpegts", "aac h264 hevc opus mp3 mp2 mpeg2video ac3 eac3 dvb_subtitle")
FORMATS = {
    ".wav": Format("wav", "pcm"),
    ".w64": Format("w64", "pcm"),
    ".aiff": Format("aiff", "pcm", True),
    ".aif": Format("aiff", "pcm", True),
    ".flac": Format("flac", "flac", True),
    ".mp3": Format("mp3", "mp3", True),
    ".m4a": Format("mp4", "aac alac", True),
    ".aac": Format("adts", "aac"),
    ".opus": Format("ogg", "opus"),
    ".ogg": Format("ogg", "opus flac"),
    ".mka": Format("matroska", "flac opus aac mp3 pcm"),
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Format("mov", "aac h264 hevc pcm mp3 mpeg4 prores dnxhd mjpeg ac3 alac mov_text"),
    ".mkv": Format("matroska", "flac h264 hevc av1 vp9 ffv1 opus aac mp3 pcm"),
    ".webm": Format("webm", "opus vp9 av1 vp8 vorbis webvtt"),
    ".ts": _MPEG_TS,
    ".y4m": Format("yuv4mpegpipe", "raw"),
}
_STREAMS = {
    **dict.fromkeys(("udp", "tcp", "srt"), _MPEG_TS),
    "rtp": Format("rtp_mpegts", _MPEG_TS.codecs),
    **dict.fromkeys(("rtmp", "rtmps"), Format("flv", "aac h264 mp3")),
    **dict.fromkeys(("rtsp", "rtsps"), Format("rtsp", "aac h264 hevc opus")),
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
        for name in (name for name in self.codecs if name not in known):
            raise HoplineError(f"there is no codec '{name}'.\n{suggest(name, known)}")
        for name in (name for name in self.allowed_losses if name not in LOSSES):
            raise HoplineError(f"there is no loss '{name}'.\n{suggest(name, LOSSES)}")

    def _asked(self, kind: str) -> list[str]:
        return [name for name in self.codecs if (name in SOUND_CODECS) == (kind == "audio")]

    def asks_for(self, kind: str) -> bool:
        setting = self.bit_rate if kind == "audio" else self.quality
        return bool(self._asked(kind)) or setting is not None

    def codec(self, kind: str, form: Format, target: str, given: str = "") -> str:
        """`given` is the input's codec: Apple Lossless does not become lossy unasked."""
        own = form.own(kind)
        if given == "alac" and given in own and not self.asks_for(kind):
            return given
        if not own:
            fix = "Name a .wav or a .mkv." if kind == "audio" else "Name a .mp4, .mkv or .y4m."
            raise HoplineError(f"{target} cannot hold {kind}.\n{fix}")
        name = (self._asked(kind) or own)[0]
        if name not in own:
            raise HoplineError(f"{target} cannot hold {name}.\nChoose from: {', '.join(own)}.")
        return name
