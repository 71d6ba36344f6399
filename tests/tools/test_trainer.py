"""The trainer's parts: validation, the data that it holds out, and the sounds that it mixes."""

import numpy as np
import pytest
import torch
from torch import nn

from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.train.corpus import open_recordings
from hopline.tools.train.excerpts import Recordings
from hopline.tools.train.trainer import VALIDATE_EVERY, Stage, Trainer
from hopline.tools.train.world import FullBandWorld, World

from support.graphs import decibels, noise, tone
from support.programs import encode


class Stopped(Exception):
    pass


def overfitting_run(checkpoint, stop_at=None):
    """Training pulls a number from 0 towards 10, while the held-out data says that 0.5 is right."""
    model = nn.ParameterDict({"number": nn.Parameter(torch.zeros(()))})
    stage = Stage(
        "only",
        4 * VALIDATE_EVERY,
        0.25 / VALIDATE_EVERY,
        model,
        loss=lambda _: (model["number"] - 10).abs(),
        validation=lambda _: (model["number"] - 0.5).abs(),
    )
    path = []

    def report(_, step, __):
        path.append(model["number"].item())
        if step == stop_at:
            raise Stopped

    Trainer(model, [stage], 0, "test", {}).run(checkpoint, report)
    return model["number"].item(), path


@pytest.mark.long
def test_a_stage_ends_with_the_weights_that_did_best_on_held_out_data(tmp_path):
    kept, path = overfitting_run(tmp_path / "whole")
    assert kept == path[2 * VALIDATE_EVERY - 1] and path[-1] > 0.7

    with pytest.raises(Stopped):
        overfitting_run(tmp_path / "broken", stop_at=3 * VALIDATE_EVERY + 10)
    assert overfitting_run(tmp_path / "broken")[0] == kept


@pytest.mark.parametrize("sources", [1, 5, 30])
def test_no_sample_is_both_trained_on_and_validated_on(sources):
    numbered = np.arange(sources * 2400, dtype="f").reshape(sources, 2, 1200)
    training, validation = (
        {sample for source in part.sources for signal in source for sample in signal}
        for part in Recordings(list(numbered), 16000).split()
    )
    assert not training & validation and len(training | validation) == numbered.size
    assert 0.05 < len(validation) / numbered.size < 0.1
    if sources == 30:  # whole voices are held out
        assert not {x // 2400 for x in training} & {x // 2400 for x in validation}


def test_recordings_stay_on_disk_and_a_subfolder_is_one_source(tmp_path):
    (tmp_path / "in/anna").mkdir(parents=True)
    for name, rate in (("anna/1.wav", 16000), ("anna/2.wav", 48000), ("ben.wav", 16000)):
        encode(tmp_path / "in" / name, tone(300, rate), rate)
    recordings = open_recordings(tmp_path / "in", 16000, tmp_path / "store")
    assert [len(source) for source in recordings.sources] == [2, 1]
    assert not recordings.sources[0][0].flags.writeable  # as only a mapped file is here
    assert recordings.sources[1][0] == pytest.approx(tone(300, 16000), abs=1e-4)

    full_band = open_recordings(tmp_path / "in", 48000, tmp_path / "store", least_rate=32000)
    assert [[len(signal) for signal in source] for source in full_band.sources] == [[48000]]

    encode(tmp_path / "in/ben.wav", tone(500, 16000), 16000)
    again = open_recordings(tmp_path / "in", 16000, tmp_path / "store")
    assert again.sources[1][0] == pytest.approx(tone(500, 16000), abs=1e-4)


def test_short_noises_come_one_by_one_and_not_as_a_loop():
    clicks = Recordings([[np.ones(80, "f")]], 16000).events(np.random.default_rng(0), 48000)
    starts = np.flatnonzero(np.diff(clicks != 0, prepend=False) & (clicks != 0))
    assert len(starts) > 2 and len(set(np.diff(starts))) > 1


@pytest.mark.long
@pytest.mark.parametrize("rate", [16000, 48000])
def test_the_world_is_varied_and_its_target_is_the_speech_in_it(rate):
    speech = Recordings([[read_mono(CLIP, rate)]], rate)
    noises = Recordings([[noise(2 * rate)], [noise(300)]], rate)
    world = (
        World(speech, noises, [], rate) if rate == 16000 else FullBandWorld(speech, noises, rate)
    )
    noisy, clean = world.batch(np.random.default_rng(0), 120)
    peaks = 20 * np.log10(abs(noisy).max(1))
    ratios = [decibels(c) - decibels(n - c) for n, c in zip(noisy, clean, strict=True)]
    assert peaks.min() < -45 and peaks.max() == 0
    assert -12 < min(ratios) < -2 and max(ratios) > 45
    gains = (noisy * clean).sum(1) / (clean * clean).sum(1)
    assert np.median(gains) == pytest.approx(1, abs=0.02)
