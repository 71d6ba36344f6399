"""Folders of recordings, held in memory at the model's rate."""

from __future__ import annotations

import warnings
from pathlib import Path

from hopline.errors import HoplineError, HoplineWarning
from hopline.program.value import Array
from hopline.tools import console
from hopline.tools.recordings import read_mono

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


def read_folder(folder: Path, rate: int) -> list[Array]:
    signals = []
    with console.progress_bar() as bar:
        for path in bar.track(audio_files(folder), description=f"Reading {folder}"):
            try:
                signals.append(read_mono(path, rate))
            except HoplineError as error:
                warnings.warn(f"skipped: {str(error).splitlines()[0][:-1]}", HoplineWarning, 2)
    audible = [signal for signal in signals if signal.any()]
    if not audible:
        raise HoplineError(f"no file in {folder} holds any sound.\nGive a folder of recordings.")
    return audible
