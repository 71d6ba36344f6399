"""What the gallery knows of a model, and helpers for making one."""

import importlib.util
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono


@dataclass
class Case:
    model: Any
    """As `streamify` gets it."""
    inputs: tuple
    """Whole signals, and then any static inputs."""
    example_steps: int
    steps_per_second: float | None
    """Of the input. None for tokens."""
    time_axis: int = -1
    output_axis: int = -1
    static_inputs: int = 0
    options: dict = field(default_factory=dict)
    offline: Callable | None = None
    """Gives the output to compare with, from the stream and the inputs. By default, the model does."""


@dataclass
class Entry:
    title: str
    source: str
    weights: str
    make: Callable[[], Case]
    is_refused: bool


ENTRIES: dict[str, Entry] = {}


def entry(title, source, weights="random", is_refused=False):
    """Adds a function that makes a `Case`. Its name is the one that `make models` takes."""

    def add(make):
        ENTRIES[make.__name__.replace("_", "-")] = Entry(title, source, weights, make, is_refused)
        return make

    return add


def speech(rate, seconds):
    """(1, samples), of a length that no stride divides."""
    return torch.from_numpy(read_mono(CLIP, rate))[None, : int(rate * seconds) + 17]


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def without_training_tools(packages=(), unused=()):
    """Lets a package's model code be imported without what only its trainer and its programs need.

    The `__init__.py` of each of `packages` is not run. Each of `unused` is imported as a stand-in.
    """
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    for name in unused:
        stand_in = sys.modules[name] = types.ModuleType(name)
        stand_in.__getattr__ = _placeholder


def _placeholder(name):
    """What a stand-in gives for any name that is imported from it."""
    if name.startswith("__"):
        raise AttributeError(name)
    return object
