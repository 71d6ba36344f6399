"""Tests that advice works: a model is given a remedy, and one that has followed it streams.

`test_all_are_followed.py` finds the first argument of each `Followed` and `advises` in its folder.
"""

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn

import hopline

from support.streams import assert_close, run_chunked


@dataclass
class Followed:
    """`refused` gets a remedy with these words. `mended`, with `options`, then streams."""

    words: str
    refused: Any
    mended: Any = None  # by default the same model
    options: dict = field(default_factory=dict)
    refused_options: dict = field(default_factory=dict)
    equals: Any = None  # where an option changes the output, what the stream must give


@contextlib.contextmanager
def advises(words, error=hopline.NotStreamable):
    """The block is refused, with a remedy that has these words. A graph's error is one text."""
    with pytest.raises(error) as caught:
        yield
    if error is hopline.NotStreamable:
        assert words in " ".join(blocker.remedy for blocker in caught.value.blockers)
    else:
        assert words in str(caught.value)


def assert_followed(case, backend="torch"):
    """The torch backend is the quickest to start."""
    x = torch.randn(1, 2, 45)
    with advises(case.words):
        hopline.streamify(case.refused, x[..., :16], **case.refused_options)
    mended = case.mended or case.refused
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hopline.HoplineWarning)
        stream = hopline.streamify(mended, x[..., :16], backend=backend, **case.options)
    if isinstance(mended, nn.Module):
        mended.eval()
    assert_close(run_chunked(stream, x), (case.equals or mended)(x))


def steps(x):
    return torch.arange(x.shape[-1])
