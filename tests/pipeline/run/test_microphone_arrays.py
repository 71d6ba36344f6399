"""A microphone array, as a sound server offers it, through real PortAudio."""

import subprocess
from contextlib import closing, contextmanager

import numpy as np
import pytest

import hopline
from hopline.plan.offline import offline_graph
from hopline.tools.bench.loopback import RATE, Loopback

from support import arrays
from support.graphs import graph_file, noise
from support.programs import hopline_command, require
from support.streams import assert_close

pytestmark = pytest.mark.loopback
ROOMY = ("--rate", str(RATE), "--block", "40ms", "--slack", "200ms")
SQUARE = "front-left,front-right,rear-left,rear-right"
BEAMFORMER = f"""
    input: {{type: audio_in}}
    stft: {{type: stft, window: 512, hop: 256}}
    mvdr: {{type: torch, module: '{arrays.__file__}:Mvdr', layout: BCFT, channels: 4}}
    istft: {{type: istft}}
    beam: {{type: audio_out}}
    heard: {{type: audio_out, from: input}}
"""


@contextmanager
def array_hearing(signal, positions, folder):
    """Yields the environment of a server whose default source hears this signal."""
    require("pulseaudio", "paplay")
    signal.T.tofile(folder / "array.raw")
    form = ("format=float32le", f"rate={RATE}", f"channels={len(signal)}")
    with closing(Loopback()) as loop:
        sink = ("module-null-sink", "sink_name=room", "norewinds=1", f"channel_map={positions}")
        loop.pactl("load-module", *sink, *form)
        options = [*(f"--{part}" for part in form), f"--channel-map={positions}"]
        command = ["paplay", "--raw", *options, "--latency-msec=200", "-d", "room", "array.raw"]
        with subprocess.Popen(command, env=loop.environment, cwd=folder) as player:
            try:
                yield loop.environment | {"PULSE_SOURCE": "room.monitor"}
            finally:
                player.terminate()
        assert "hopline" not in loop.pactl("list", "short", "sources")


def record(graph, environment, folder, *arguments):
    words = ("run", graph, "-i", "mic", "--duration", 1, *ROOMY, *arguments)
    hopline_command(*words, env=environment, cwd=folder)


def is_part_of(heard, period):
    """Whether each channel is its own channel of a repeating signal, sample for sample."""
    start = int(abs(period[0] - heard[0, 0]).argmin())
    return np.array_equal(heard, period.take(start + np.arange(heard.shape[1]), 1, mode="wrap"))


@pytest.mark.parametrize(
    ("positions", "option", "taken"),
    [
        ("aux0,aux1,aux2,aux3,aux4,aux5,aux6", (), slice(None)),
        (SQUARE, ("--channel", "4,2"), [3, 1]),
    ],
)
def test_channels_come_unmixed_and_in_order(positions, option, taken, tmp_path):
    period = noise(positions.count(",") + 1, 4801)
    with array_hearing(np.tile(period, 600), positions, tmp_path) as environment:
        record("copy", environment, tmp_path, "-o", "heard.npy", *option)
    assert is_part_of(np.load(tmp_path / "heard.npy"), period[taken])


def test_a_beamformer_runs_live_on_four_microphones(tmp_path):
    graph, period = graph_file(tmp_path, BEAMFORMER), noise(4, 48001) + noise(48001, seed=1)
    plan = hopline.load(graph).plan_at(RATE, 4, "native")
    # These are PulseAudio's own positions for four channels, which are not ALSA's.
    positions = "front-left,front-center,front-right,rear-center"
    with array_hearing(np.tile(period, 120), positions, tmp_path) as environment:
        record(graph, environment, tmp_path, "-o", "beam=beam.npy", "-o", "heard=heard.npy")
    heard = np.load(tmp_path / "heard.npy")
    assert heard.shape == (4, RATE) and is_part_of(heard, period)
    wanted, _ = offline_graph(plan, {"input": heard})
    assert_close(np.load(tmp_path / "beam.npy"), wanted)
