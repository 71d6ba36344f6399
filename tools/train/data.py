"""The folders that a run trains on, and the part of them that is held out to validate it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from hopline.errors import HoplineError
from hopline.tools.train.corpus import (
    audio_files,
    listing_digest,
    open_recordings,
    read_folder,
    video_files,
)
from hopline.tools.train.excerpts import HOLD_OUT_EVERY, Recordings, Signal, split_items
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.rooms import rooms_to_train_in
from hopline.tools.train.voices import RATE

Item = TypeVar("Item")
Part = Literal["all", "training", "validation"]


class TooLittleToHoldOut(Exception):
    """Training can go on, but it cannot be validated."""


def _pair_files(folder: Path) -> list[Path]:
    parts = ("mono", "binaural", "poses")
    return sorted(file for part in parts for file in folder.rglob(f"{part}.*"))


_FILES_OF: dict[str, Callable[[Path], list[Path]]] = {
    "speech": audio_files,
    "noise": audio_files,
    "rooms": audio_files,
    "sofa": lambda path: [path],
    "pairs": _pair_files,
    "video": video_files,
    "words": lambda folder: [*audio_files(folder), folder / "index.tsv"],
}


@dataclass(frozen=True)
class Data:
    """What a task draws its examples from. A task asks in the same way for either part."""

    paths: Mapping[str, Path]
    """By the name of their option."""
    store: Path
    """The folder for decoded recordings."""
    part: Part = "all"
    _loaded: dict[Any, Any] = field(default_factory=dict)

    def only(self, part: Part) -> Data:
        return replace(self, part=part)

    def load(self, read: Callable[..., Item], option: str, *arguments: Any) -> Item:
        """`read(path, *arguments)`, which runs only once for all parts."""
        key = (read, option, *arguments)
        if key not in self._loaded:
            self._loaded[key] = read(self.paths[option], *arguments)
        return self._loaded[key]  # type: ignore[no-any-return]

    def recordings(self, option: str, rate: int = RATE, least_rate: int = 0) -> Recordings:
        recordings = self.load(open_recordings, option, rate, self.store, least_rate)
        if self.part == "all":
            return recordings
        training, validation = recordings.split()
        return training if self.part == "training" else validation

    def rooms(self) -> list[Signal]:
        """The same for both parts. Every third room is left out, for `hopline eval`."""
        if "rooms" not in self.paths:
            return []
        return rooms_to_train_in(self.load(read_folder, "rooms", RATE))

    def share_of(self, items: Sequence[Item]) -> Sequence[Item]:
        """This part's share of examples that cannot be cut in two, such as words."""
        if self.part == "validation" and len(items) < HOLD_OUT_EVERY:
            raise TooLittleToHoldOut
        if self.part == "all" or len(items) < HOLD_OUT_EVERY:
            return items
        training, validation = split_items(items)
        return training if self.part == "training" else validation

    def files(self) -> dict[str, list[Path]]:
        """For each option, the files that training reads. Reading reports the unreadable ones."""
        return {
            option: [x for x in _FILES_OF[option](path) if x.is_file() and os.access(x, os.R_OK)]
            for option, path in self.paths.items()
        }

    def digests(self) -> dict[str, str]:
        """By option. A folder may move, but the names inside it set the order and the labels."""
        return {
            f"--{option}": listing_digest(self.paths[option], files)
            for option, files in self.files().items()
        }

    def require(self, task: str, recipe: Recipe) -> None:
        # Recorded pairs stand in for everything that pairs would be rendered from.
        has_pairs = "pairs" in self.paths and "pairs" in recipe.may_use
        needs = ("pairs",) if has_pairs else recipe.needs
        fix = "Give it:  " + " ".join(f"--{option} PATH" for option in needs)
        for option in _FILES_OF:
            if option in needs and option not in self.paths:
                raise HoplineError(f"{task} needs --{option}.\n{fix}")
            if option in self.paths and option not in (*needs, *recipe.may_use):
                raise HoplineError(f"{task} does not use --{option}.\n{fix}")
