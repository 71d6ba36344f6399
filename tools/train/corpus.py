"""Folders of recordings, decoded once to disk so that training reads only what it draws."""

from __future__ import annotations

import hashlib
import io
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.files import digest, write_atomically
from hopline.program.value import Array
from hopline.tools import console
from hopline.tools.recordings import read_mono, sample_rate
from hopline.tools.train.excerpts import Recordings

_AUDIO = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aac", ".aif", ".aiff", ".wma"}
_VIDEO = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".y4m"}


def _files(folder: Path, suffixes: set[str], kind: str) -> list[Path]:
    found = sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in suffixes and p.is_file())
    if not found:
        raise HoplineError(f"there are no {kind} files in {folder}.\nGive a folder of recordings.")
    return found


def audio_files(folder: Path) -> list[Path]:
    return _files(folder, _AUDIO, "audio")


def video_files(folder: Path) -> list[Path]:
    return _files(folder, _VIDEO, "video")


def _audible(path: Path, rate: int, least_rate: int = 0) -> Array | None:
    try:
        if least_rate and sample_rate(path) < least_rate:
            return None
        signal = read_mono(path, rate)
    except HoplineError as error:
        warnings.warn(f"skipped: {str(error).splitlines()[0][:-1]}", HoplineWarning, 2)
        return None
    return signal if signal.any() else None


def _silent(folder: Path) -> HoplineError:
    return HoplineError(f"no file in {folder} holds any sound.\nGive a folder of recordings.")


def read_folder(folder: Path, rate: int) -> list[Array]:
    """Into memory, for a small folder such as one of impulse responses."""
    signals = (_audible(path, rate) for path in audio_files(folder))
    if not (audible := [signal for signal in signals if signal is not None]):
        raise _silent(folder)
    return audible


def listing_digest(folder: Path, files: list[Path]) -> str:
    """Of the files' contents and their names inside the folder, wherever that lies."""
    listing = [(path.relative_to(folder).as_posix(), digest(path)) for path in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def open_recordings(folder: Path, rate: int, store: Path, least_rate: int = 0) -> Recordings:
    """Decodes the folder into one file in `store`, unless a stopped run has left it there.

    The files of one subfolder are one source. Files sampled under `least_rate` are left out, so
    the result may have no source at all.
    """
    files = audio_files(folder)
    name = f"{listing_digest(folder, files)[:16]}-{rate}-{least_rate}"
    samples, index = store / f"{name}.samples", store / f"{name}.npy"
    if not index.exists():
        store.mkdir(exist_ok=True)
        _decode(files, rate, least_rate, samples, index)
    ends = np.load(index)
    if not ends[-1]:
        if not least_rate:
            raise _silent(folder)
        return Recordings([], rate)
    signals = np.split(np.asarray(np.memmap(samples, np.float32, "r")), ends[:-1])
    sources = defaultdict(list)
    for path, signal in zip(files, signals, strict=True):
        if len(signal):
            sources[path if path.parent == folder else path.parent].append(signal)
    return Recordings(list(sources.values()), rate)


def _decode(files: list[Path], rate: int, least_rate: int, samples: Path, index: Path) -> None:
    """Writes the files' samples end to end, and then where each one ends."""
    lengths = []
    with samples.open("wb") as file, console.tracking(files, f"Decoding at {rate} Hz") as tracked:
        for path in tracked:
            signal = _audible(path, rate, least_rate)
            lengths.append(0 if signal is None else len(signal))
            if signal is not None:
                file.write(signal.astype(np.float32).tobytes())
    content = io.BytesIO()
    np.save(content, np.cumsum(lengths))
    write_atomically(index, content.getvalue())
