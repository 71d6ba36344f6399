"""A few seconds of each kind of training data, and a way to run commands on them."""

import numpy as np
import pytest

from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.commands import invoke
from support.graphs import noise, tone
from support.programs import encode
from support.sofa import write_sofa
from support.video import make


@pytest.fixture(scope="session")
def material(tmp_path_factory):
    folder = tmp_path_factory.mktemp("material")
    for name in ("speech", "noise", "rooms", "video", "pairs/take", "words/high", "words/low"):
        (folder / name).mkdir(parents=True)
    speech = read_mono(CLIP, 22050)[:66150]
    encode(folder / "speech/<a>.flac", speech, 22050)
    encode(folder / "noise/a.flac", noise(30000), 22050)
    for index in range(3):
        response = noise(4000, seed=index) * np.exp(-np.arange(4000) / 600)
        encode(folder / f"rooms/{index}.wav", response, 16000)
    encode(folder / "pairs/take/mono.flac", speech, 22050)
    encode(folder / "pairs/take/binaural.flac", [speech, 0.5 * speech], 22050)
    (folder / "pairs/take/poses.csv").write_text("time,azimuth\n0,80\n3,100\n")
    for speaker in range(8):
        for word, hertz in (("high", 2000), ("low", 300)):
            said = tone(hertz + 9 * speaker, 16000, 0.4)
            encode(folder / f"words/{word}/{speaker}_0.wav", said, 16000)
    make(folder / "video/a.mp4", "testsrc2=s=192x160:d=0.5")
    write_sofa(folder / "head.sofa")
    return folder


@pytest.fixture
def command(material, monkeypatch):
    """Runs in this process, in the folder of the material."""
    monkeypatch.chdir(material)
    return invoke
