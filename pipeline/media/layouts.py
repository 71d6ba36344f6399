"""Gives each channel its place in a codec, which may know only some layouts."""

from __future__ import annotations

import functools
import io
from typing import NamedTuple

import av
import numpy as np

from hopline.media.containers import open_container
from hopline.media.formats import SOUND_CODECS, Destination

_USUAL = {
    1: ("mono",),
    2: ("stereo",),
    3: ("3.0",),
    4: ("quad", "4.0"),
    5: ("5.0",),
    6: ("5.1",),
    7: ("6.1", "6.1(back)"),
    8: ("7.1", "7.1(wide)"),
}
_FEWEST_WITH_LFE = 6
_SPEAKER_ORDER = [channel.name for channel in av.AudioLayout("0x3ffff").channels]
_TO_BACK, _TO_SIDE = {"SL": "BL", "SR": "BR"}, {"BL": "SL", "BR": "SR"}
_UNPLACED = ("NONE", "UNK", "UNSD", "USR")
Speakers = tuple[str, ...]


class Arrangement(NamedTuple):
    layout: str
    """By FFmpeg's name."""
    order: list[int]
    """Which of our channels goes to each of the layout's."""
    options: dict[str, str]
    """For the encoder."""


def speakers_of(layout: av.AudioLayout) -> Speakers | None:
    """None where the layout is only a count, or labels its channels without placing them."""
    names = tuple(channel.name for channel in layout.channels)
    is_placed = len(set(names)) == len(names) and not any(x.startswith(_UNPLACED) for x in names)
    return names if is_placed else None


def _renamed(speakers: Speakers, names: dict[str, str]) -> Speakers:
    """A single pair of surrounds is called side by some formats, and back by others."""
    is_taken = not set(speakers).isdisjoint(names.values())
    return speakers if is_taken else tuple(names.get(name, name) for name in speakers)


def _options(encoder: str, channels: int) -> dict[str, str]:
    # Left to itself, libopus puts 5 and 7 channels in the wrong places.
    return {"mapping_family": "1"} if encoder == "libopus" and channels > 2 else {}


@functools.cache
def _read_back(container: str, encoder: str, layout: str) -> Speakers | None:
    """The speakers of a moment of silence that is written in this layout. Empty if it cannot be."""
    file, wanted = io.BytesIO(), av.AudioLayout(layout)
    try:
        with open_container(file, "w", format=container) as writing:
            stream = writing.add_stream(encoder, 48000, _options(encoder, wanted.nb_channels))
            stream.codec_context.layout = layout
            silence = np.zeros((1, 9600 * wanted.nb_channels), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "flt", layout)
            frame.sample_rate, frame.pts = 48000, 0
            writing.mux([*stream.encode(frame), *stream.encode(None)])
        with open_container(io.BytesIO(file.getvalue())) as reading:
            return speakers_of(next(reading.decode(audio=0)).layout)
    except (av.FFmpegError, ValueError, IndexError, StopIteration):
        return ()


def _survives(container: str, encoder: str, layout: str) -> bool:
    """PCM in a container that stores no layout counts too, since its channels keep their order."""
    if (found := _read_back(container, encoder, layout)) is None:
        return encoder.startswith("pcm_")
    return _renamed(found, _TO_BACK) == _renamed(
        speakers_of(av.AudioLayout(layout)) or (), _TO_BACK
    )


def _place(speaker: str) -> int:
    return _SPEAKER_ORDER.index(speaker) if speaker in _SPEAKER_ORDER else len(_SPEAKER_ORDER)


def arrange(
    to: Destination, codec: str, encoder: str, channels: int, speakers: Speakers | None
) -> Arrangement:
    in_order, options = list(range(channels)), _options(encoder, channels)
    if channels <= 2 and (speakers is None or channels == 1):
        return Arrangement(_USUAL[channels][0], in_order, options)
    is_stream = to.form.container in ("rtsp", "rtp_mpegts", "flv")
    container = "matroska" if is_stream else to.form.container
    if speakers:
        # AAC has a standard form for back surrounds, and for side ones only a rarely read one.
        first = _renamed(speakers, _TO_BACK) if codec == "aac" else speakers
        for names in (first, _renamed(speakers, _TO_BACK), _renamed(speakers, _TO_SIDE)):
            order = sorted(in_order, key=lambda channel: _place(names[channel]))
            layout = av.AudioLayout("+".join(names[channel] for channel in order)).name
            if _survives(container, encoder, layout):
                return Arrangement(layout, order, options)
            if codec == "pcm" and _read_back(container, encoder, layout) == speakers:
                return Arrangement(layout, in_order, options)  # AIFF has its own order for 7.1
        problem = (
            f"{codec} in {to.name} cannot hold the layout {av.AudioLayout('+'.join(speakers)).name}"
        )
        to.encoding.refuse_unless_allowed("layout", problem, "Write a .wav or a .flac")
    if codec == "pcm":
        return Arrangement(f"{channels} channels", in_order, options)
    if SOUND_CODECS[codec].bits_per_channel and channels >= _FEWEST_WITH_LFE:
        if codec == "opus":  # it can also keep channels apart, with no positions
            return Arrangement(f"{channels} channels", in_order, {"mapping_family": "255"})
        problem = (
            f"these {channels} channels name no layout, and {codec} would keep only the bass of "
            "the fourth"
        )
        to.encoding.refuse_unless_allowed("layout", problem, "Write a .wav or a .flac")
    usual = _USUAL[channels]
    layout = next((name for name in usual if _survives(container, encoder, name)), usual[0])
    return Arrangement(layout, in_order, options)
