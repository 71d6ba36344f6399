"""Speech for the nodes that listen."""

import numpy as np
import pytest

import hopline
from hopline.models import hub

from support.graphs import noise
from support.streams import random_cuts

TINY = {"model": "openai/whisper-tiny", "language": "en"}


def tiny_whisper():
    """Its folder. The test is skipped if it is not in the hub's cache and cannot be downloaded."""
    try:
        return hub.fetch(TINY["model"])
    except hopline.HoplineError as error:
        pytest.skip(str(error))


def placed(phrase, *leads):
    """After each silence, of that many seconds, in noise 10 dB under it."""
    x = np.concatenate(
        [*(np.pad(phrase, (int(lead * 16000), 0)) for lead in leads), np.zeros(16000, "f")]
    )
    return x + noise(len(x), level=phrase.std() * 10**-0.5)


def in_chunks(graph, x, seed=0):
    cuts = random_cuts(len(x), seed, 30)
    with graph.open(16000) as stream:
        return [event for part in np.split(x, cuts) for event in stream.push(part)] + stream.flush()


def badly_recorded(x, how):
    """The same recording, as a bad cable or a gain left at zero would give it."""
    return {
        "quiet": x * 1e-3,
        "very quiet": x * 1e-5,
        "offset": x * 0.01 + 0.3,
        "inverted": np.stack([x, -x]),
        "all at once": np.stack([x * 1e-3 + 0.2, x * -0.9e-3 - 0.5]),
        "two of six inverted": np.stack([x, -x, 0 * x, 0 * x + 0.1, -x, x]),
    }[how]
