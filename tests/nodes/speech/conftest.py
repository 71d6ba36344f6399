"""A spoken phrase and a small Whisper, for the tests in this folder."""

import pytest

from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.events import trimmed

from support.graphs import fixed_denoiser
from support.speech import tiny_whisper


@pytest.fixture(scope="module")
def phrase():
    return trimmed(fixed_denoiser().process(read_mono(CLIP, 16000), 16000))


@pytest.fixture(scope="module")
def whisper():
    return tiny_whisper()
