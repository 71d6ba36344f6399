"""A spoken phrase and a small Whisper, for the tests in this folder."""

import pytest

import hopline
from hopline.models import hub
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.events import trimmed

from support.graphs import fixed_denoiser
from support.speech import TINY


@pytest.fixture(scope="module")
def phrase():
    return trimmed(fixed_denoiser().process(read_mono(CLIP, 16000), 16000))


@pytest.fixture(scope="module")
def whisper():
    try:
        return hub.fetch(TINY["model"])
    except hopline.HoplineError as error:
        pytest.skip(str(error))
