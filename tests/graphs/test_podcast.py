"""`podcast` as a whole, by FFmpeg's meter."""

import time

import numpy as np
import pytest

import hopline
from hopline.engine.engine import Engine
from hopline.run.files import run_files
from hopline.run.meter import LoudnessMeter
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.commands import invoke
from support.graphs import decibels, fixed_denoiser, load, noise, tone
from support.programs import DATA, decode, encode, hopline_command, meter, needs_data
from support.video import run

RATE = 16000


def as_file(path, x, rate=RATE):
    return encode(path, x, rate, "-c:a", "pcm_f32le")


@pytest.fixture(scope="module")
def voice():
    """20 seconds, at an RMS level of 1."""
    x = np.resize(fixed_denoiser().process(read_mono(CLIP, RATE), RATE), 20 * RATE)
    return x / x.std()


@pytest.fixture(params=["file", "live"])
def finished(request, tmp_path):
    def finish(x):
        if request.param == "live":
            return hopline.load("podcast").process(x, RATE)
        return np.load(run("podcast", as_file(tmp_path / "in.wav", x), tmp_path / "out.npy"))[0]

    return finish


@pytest.mark.parametrize("rate", [8000, 44100])
def test_our_meter_agrees_with_ffmpegs(rate, tmp_path):
    speech = read_mono(CLIP, rate)
    x = np.stack([np.r_[speech, 0.02 * speech], np.r_[0 * speech, 0.3 * speech]])
    x[1, : 2 * rate] += tone(60, rate, 2, 0.1)
    ours = LoudnessMeter(rate, (1, 1))
    for chunk in np.array_split(x, 7, axis=1):
        ours.add(chunk)
    assert ours.integrated() == pytest.approx(meter(as_file(tmp_path / "a.wav", x, rate))[0], abs=0.1)  # fmt: skip


@pytest.mark.parametrize(
    ("rate", "channels", "seconds", "gain", "lufs"),
    [
        (16000, 1, 1.5, 0.02, -16),
        (16000, 1, 6, 1, -23),
        (16000, 1, 10, 0.3, -11),
        pytest.param(16000, 1, 70, 0.05, -16, marks=pytest.mark.long),
        pytest.param(44100, 2, 4, 2, -16, marks=pytest.mark.long),
        pytest.param(44100, 2, 65, 0.1, -14, marks=pytest.mark.long),
    ],
)
def test_a_file_lands_on_its_loudness_under_its_peak(rate, channels, seconds, gain, lufs, tmp_path):
    x = gain * np.tile(np.resize(read_mono(CLIP, rate), int(seconds * rate)), (channels, 1))
    source = as_file(tmp_path / "a.wav", x, rate)
    loudness, peak = meter(run(hopline.load("podcast", lufs=lufs), source, tmp_path / "b.wav"))
    assert loudness == pytest.approx(lufs, abs=0.5) and peak <= -1.4


@pytest.mark.parametrize(("name", "bit_rate"), [("b.mp3", "96k"), ("b.m4a", "96k"), ("b.opus", "48k")])  # fmt: skip
@pytest.mark.long
def test_so_does_a_lossy_file(name, bit_rate, tmp_path):
    source = as_file(tmp_path / "a.wav", np.tile(read_mono(CLIP, 44100), (2, 2)), 44100)
    invoke("run", "podcast", "-i", source, "-o", tmp_path / name, "--bit-rate", bit_rate)
    loudness, peak = meter(tmp_path / name)
    assert loudness == pytest.approx(-16, abs=0.5) and peak < -1


def test_a_pipe_cannot_be_read_twice_and_so_is_followed(voice, tmp_path):
    content = as_file(tmp_path / "a.wav", 0.02 * voice).read_bytes()
    hopline_command("run", "podcast", "-i", "-", "-o", tmp_path / "b.wav", input=content, text=False)  # fmt: skip
    assert meter(tmp_path / "b.wav")[0] == pytest.approx(-16, abs=1)


@pytest.mark.long
def test_a_quiet_file_does_not_fade_in(voice, tmp_path):
    quiet, loud = (
        decode(run("podcast", as_file(tmp_path / "a.wav", level * voice), tmp_path / f"{level}.wav"))
        for level in (0.004, 0.1)
    )  # fmt: skip
    assert decibels(quiet[0, :RATE]) == pytest.approx(decibels(loud[0, :RATE]), abs=1)


def test_silence_stays_silent(tmp_path):
    source = as_file(tmp_path / "a.wav", np.zeros(RATE))
    assert not decode(run("podcast", source, tmp_path / "b.wav")).any()


def test_a_gain_after_it_is_not_undone_and_a_target_out_of_reach_is_told(voice, tmp_path):
    source = as_file(tmp_path / "a.wav", 0.01 * voice)
    nodes = "a: {type: loudness, on_files: exact, most_gain: %d}\nb: {type: gain, db: -6}"
    assert meter(run(load(tmp_path, nodes % 40), source, tmp_path / "b.wav"))[0] == pytest.approx(-22, abs=0.1)  # fmt: skip
    with pytest.warns(hopline.HoplineWarning, match=r"node 'a' misses -16 LUFS by 1\d\.\d LU"):
        run(load(tmp_path, nodes % 10), source, tmp_path / "c.wav")


@needs_data
@pytest.mark.parametrize(("first", "second", "seconds"), [("1088", "2136", 4), ("6272", "460", 8)])
@pytest.mark.parametrize("levels", [(-24, -38), (-38, -24)])
@pytest.mark.long
def test_speakers_14_db_apart_leave_within_3_lu(first, second, seconds, levels, finished, tmp_path):
    def turns(speaker, level):
        paths = sorted((DATA / "speech/test").glob(f"{speaker}-*.flac"))
        x = np.concatenate([read_mono(path, RATE) for path in paths])[: 32 * RATE]
        x *= 10 ** ((level - meter(as_file(tmp_path / "one.wav", x))[0]) / 20)
        return np.pad(x.reshape(-1, seconds * RATE), ((0, 0), (0, RATE // 2)))

    talk = np.stack([turns(first, levels[0]), turns(second, levels[1])], 1)
    heard = finished(talk.ravel() + noise(talk.size, level=1e-3)).reshape(talk.shape)
    one, other = (meter(as_file(tmp_path / "one.wav", heard[:, n].ravel()))[0] for n in (0, 1))
    assert abs(one - other) <= 3


@pytest.mark.long
def test_noise_is_not_turned_up_before_speech_or_in_a_pause(voice, finished):
    x = np.r_[np.zeros(10 * RATE), 0.03 * voice[: 10 * RATE], np.zeros(15 * RATE)].astype("f")
    y = finished(x + noise(len(x), level=3e-3))
    lead_in, speech, early, late = (
        decibels(y[start * RATE : end * RATE]) for start, end in ((5, 10), (12, 20), (21, 23), (32, 34))
    )  # fmt: skip
    assert max(lead_in, early) < speech - 30 and late < early + 1


def test_the_reported_speed_counts_the_measuring_but_not_the_compiling(tmp_path, monkeypatch):
    now, start = [0.0], Engine.__init__

    def slow_start(*arguments, **options):
        now[0] += 1000
        start(*arguments, **options)

    def progress(label, *_):
        now[0] += label == "Measuring"

    monkeypatch.setattr(Engine, "__init__", slow_start)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    source = as_file(tmp_path / "a.wav", tone(1000, RATE, 2, 0.1))
    graph = load(tmp_path, "even: {type: loudness, on_files: exact}")
    ports = {"input": str(source)}, {"output": str(tmp_path / "b.wav")}
    report = run_files(graph, *ports, on_progress=progress)
    assert 1 <= report["seconds"] / report["speed"] < 1000
