"""Live runs through real PortAudio, on a PulseAudio loopback."""

import json
import os
import pty
import re
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.tools.bench.loopback import RATE, Loopback, lag
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import decibels, graph_file, noise
from support.live import ended, hopline_run, read_until
from support.programs import HOPLINE, decode, encode, forked_python, require

pytestmark = pytest.mark.loopback
# These tests are about what is heard, not how soon, so they ride out a busy machine.
ROOMY = ("--rate", RATE, "--block", "40ms", "--slack", "200ms")


@pytest.fixture
def loop(tmp_path, monkeypatch):
    require("pulseaudio", "paplay")
    monkeypatch.chdir(tmp_path)
    with closing(Loopback()) as loop:
        yield loop


@contextmanager
def live(loop, graph, source, target, *arguments, forked=False):
    """Yields once the run has printed its latency, and so is under way."""
    words = (graph, "-i", source, "-o", target, *ROOMY, *arguments)
    with hopline_run(*words, forked=forked, env=loop.environment) as process:
        read_until(process, "Latency:")
        yield process


def matching_share(wanted, heard):
    """The share of quarter seconds that are heard, each allowed its own delay."""
    errors = []
    for start in range(0, len(wanted) - RATE // 4, RATE // 4):
        part = wanted[start : start + RATE // 4]
        at = np.argmax(np.nan_to_num(similarity(part, heard)))
        errors.append(decibels(heard[at : at + len(part)] - part) - decibels(wanted))
    return np.mean(np.array(errors) < -25)


def similarity(part, heard):
    from scipy.signal import fftconvolve

    return 2 * fftconvolve(heard, part[::-1], "valid") - fftconvolve(
        heard**2, np.ones(len(part)), "valid"
    )


def test_the_far_end_hears_the_file_run_of_the_same_input(loop):
    nodes = "d: {type: graph, path: denoise}\noutput: {type: audio_out}\nraw: {type: audio_out, from: input}"
    graph, speech = graph_file(loop._folder, nodes), read_mono(CLIP, RATE)[: 3 * RATE]
    records = ("--report", "run.json", "--trace", "trace.json")
    outputs = ("output=speaker:pulse", "-o", "raw=raw.npy", *records)
    with loop.recording() as channels, live(loop, graph, "mic:pulse", *outputs) as process:
        with loop.speaking(np.pad(speech, (2 * RATE, RATE // 2))) as player:
            player.wait()
        process.send_signal(signal.SIGINT)
        said = ended(process, 0)
    captured = np.load("raw.npy")[0]
    start = lag(speech, captured)
    assert matching_share(speech, captured) > 0.9
    wanted = hopline.load("denoise").process(captured, RATE)[start : start + len(speech)]
    assert matching_share(wanted, channels[1]) > 0.9
    assert "feedback" in said
    assert re.search(
        r"Latency: \S+ device in \+ 32.0 algorithmic \+ \S+ buffering \+ \S+ compute \+ \S+ device out = ",
        said,
    )
    with Path("run.json").open() as report, Path("trace.json").open() as trace:
        figures, events = json.load(report), json.load(trace)["traceEvents"]
    assert figures["hops"] == len(captured) // 768 and {"late_hops", "dropouts"} < set(figures)
    assert 0 < figures["hop_ms"]["p50"] <= figures["hop_ms"]["p99"] <= figures["hop_ms"]["max"]
    assert 32 < figures["latency_ms"]["total"] <= 48
    assert {"step", "d/flow"} <= {event["name"] for event in events if event["ph"] == "X"}


def test_a_file_plays_at_real_time_pace_to_its_end(loop):
    encode("in.wav", x := noise(3 * RATE), RATE, "-c:a", "pcm_f32le")
    with (
        loop.recording() as channels,
        live(loop, "copy", "in.wav", "speaker:pulse", forked=True) as process,
    ):
        began = time.monotonic()
        ended(process, 0)
    assert time.monotonic() - began > 2.5
    assert matching_share(x[RATE - 1 :], channels[1]) == 1


@pytest.mark.parametrize(("channel", "hears"), [(1, True), (2, False)])
def test_a_chosen_channel_is_recorded_for_the_duration(channel, hears, loop):
    loop.environment["PULSE_SOURCE"] = "bus.monitor"
    with (
        loop.speaking(noise(30 * RATE)),
        live(
            loop,
            "copy",
            "mic:pulse",
            "out.wav",
            "--channel",
            channel,
            "--duration",
            2.5,
            forked=True,
        ) as process,
    ):
        said = ended(process, 0)
    assert decode("out.wav").shape == (1, 2.5 * RATE)
    assert decode("out.wav").any() == hears == ("only zeros" not in said)


@pytest.mark.parametrize(("source", "channels"), [("bus.monitor", 2), ("mic", 1)])
@pytest.mark.parametrize("is_default", [False, True])
def test_a_microphone_keeps_its_channels(source, channels, is_default, loop):
    loop.environment["PULSE_SOURCE"] = source
    if is_default:
        loop.pactl("set-default-source", loop.environment.pop("PULSE_SOURCE"))
    with (
        loop.speaking(noise(30 * RATE)),  # on the left channel alone
        live(loop, "copy", "mic:pulse", "out.npy", "--duration", 0.5, forked=True) as process,
    ):
        ended(process, 0)
    assert np.load("out.npy").any(1).tolist() == [True, False][:channels]


def test_a_slow_node_that_fails_beside_a_speaker_ends_the_run(loop, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import sys, time, hopline\nclass Bad(hopline.HostNode):\n    slow = True\n"
        "    def open(self, inputs):\n        self.seen = 0\n"
        "    def process(self, chunk):\n        self.seen += chunk.size\n"
        "        if self.seen > 36000:\n            sys.exit(0)\n        return chunk\n"
    )
    nodes = "heard: {type: audio_out}\nb: {type: 'bad.py:Bad'}\nkept: {type: audio_out}"
    outputs = ("heard=speaker:pulse", "-o", "kept=out.flac")
    with live(loop, graph_file(tmp_path, nodes), "mic:pulse", *outputs, forked=True) as process:
        assert "node 'b' failed: it called sys.exit(0)" in ended(process, 1)
    assert 24000 < decode("out.flac").shape[1] <= 36000


def test_a_device_that_vanishes_ends_the_run_and_the_recording_is_kept(loop):
    with (
        loop.speaking(noise(30 * RATE)),
        live(loop, "copy", "mic:pulse", "out.flac", forked=True) as process,
    ):
        time.sleep(1.5)
        loop.stop()
        assert "'pulse' stopped" in ended(process, 1)
    assert decibels(decode("out.flac")[0, -RATE // 2 :]) > -25


def test_reconnect_waits_for_the_device_and_goes_on(loop):
    x = noise(2 * RATE)
    with live(loop, "copy", "mic:pulse", "speaker:pulse", "--reconnect") as process:
        loop.stop()
        read_until(process, "is gone")
        loop.start()
        read_until(process, "is back")
        with loop.recording() as channels, loop.speaking(np.pad(x, (2 * RATE, RATE))) as player:
            player.wait()
        process.terminate()
        ended(process, 0)
    heard = channels[1][lag(x, channels[1]) :][: len(x)]
    assert abs(decibels(heard) - decibels(x)) < 1


def test_an_exception_in_a_node_ends_the_run_and_the_recording_is_kept(loop, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import hopline\nclass Bad(hopline.HostNode):\n    def open(self, inputs):\n        self.seen = 0\n"
        "    def process(self, chunk):\n        self.seen += chunk.size\n"
        "        assert self.seen < 48000, 'out of cheese'\n        return chunk\n"
    )
    with live(
        loop, graph_file(tmp_path, "b: {type: 'bad.py:Bad'}"), "mic:pulse", "out.wav", forked=True
    ) as process:
        assert "graph.yaml:4: node 'b' failed: AssertionError: out of cheese" in ended(process, 1)
    assert 42000 < decode("out.wav").shape[1] < 48000


def test_the_virtual_microphone_has_the_runs_channels_and_goes_with_the_run(loop):
    encode("stereo.wav", noise(2, 30 * RATE), RATE)
    encode("in.wav", x := noise(4 * RATE), RATE, "-c:a", "pcm_f32le")
    with live(loop, "copy", "stereo.wav", "virtual-mic") as killed:
        assert re.search(r"hopline_mic\t.* 2ch ", loop.pactl("list", "short", "sources"))
        killed.kill()  # what it leaves behind must not stop the next run
    with live(loop, "copy", "in.wav", "virtual-mic", forked=True) as process:
        assert loop.pactl("list", "short", "sources").count("hopline_mic") == 1
        with loop.recording("hopline_mic") as channels:
            time.sleep(3)
        ended(process, 0)
    assert matching_share(channels[0][-RATE:], x) >= 2 / 3
    assert "hopline" not in loop.pactl("list", "short", "modules")


TWO_INPUTS = """
version: 1
nodes:
  near: {type: audio_in}
  far: {type: audio_in}
  played: {type: audio_out, from: near}
  near_kept: {type: audio_out, from: near}
  far_kept: {type: audio_out, from: far}
"""


@contextmanager
def live_with_two_inputs(loop, near, far, played, *arguments, **options):
    Path("two.yaml").write_text(TWO_INPUTS)
    others = ("-i", f"far={far}", "-o", "near_kept=near.npy", "-o", "far_kept=far.npy")
    with live(
        loop, "two.yaml", f"near={near}", f"played={played}", *others, *arguments, **options
    ) as process:
        yield process


@pytest.mark.parametrize("far", ["monitor", "mic:bus.monitor"])
def test_a_monitor_follows_the_microphone_in_step_into_the_virtual_microphone(far, loop):
    """The bus's left channel is the microphone, so both inputs hear the same sound at once."""
    loop.environment["PULSE_SINK"] = "bus"
    # It is dull, and compared briefly, since the output is stretched while the new sink settles.
    x = np.fft.irfft(np.fft.rfft(noise(60 * RATE))[: 60 * 500], 60 * RATE) * 5
    with (
        loop.speaking(x),
        live_with_two_inputs(loop, "mic:pulse", far, "virtual-mic", "--report", "run.json") as process,
    ):  # fmt: skip
        with loop.recording("hopline_mic") as channels:
            time.sleep(4)
        process.send_signal(signal.SIGINT)
        ended(process, 0)
    (near,), (left, right) = np.load("near.npy"), np.load("far.npy")
    assert len(near) == len(left) and not right.any()
    assert abs(lag(near[-RATE:], left) - (len(near) - RATE)) < 0.01 * RATE
    part = channels[0][-RATE:][:1200]
    assert decibels(near[similarity(part, near).argmax() :][:1200] - part) < decibels(part) - 20
    assert json.loads(Path("run.json").read_text())["followers"]["far"]["late_seconds"] < 0.2


@pytest.mark.parametrize("lengths", [(RATE // 2, RATE), (RATE, RATE // 2)])
def test_two_files_of_unequal_length_play_whole(lengths, loop):
    signals = dict(zip(("near", "far"), map(noise, lengths), strict=True))
    for name, x in signals.items():
        encode(f"{name}.wav", x, RATE, "-c:a", "pcm_f32le")
    with live_with_two_inputs(loop, "near.wav", "far.wav", "speaker:pulse", forked=True) as process:
        ended(process, 0)
    for name, x in signals.items():
        assert np.array_equal(np.load(f"{name}.npy")[0], np.pad(x, (0, RATE - len(x))))


def test_a_file_follows_a_microphone_though_it_is_the_first_input(loop):
    encode("near.wav", x := noise(RATE // 2), RATE, "-c:a", "pcm_f32le")
    with live_with_two_inputs(
        loop, "near.wav", "mic:pulse", "a.wav", "--duration", 1, forked=True
    ) as process:
        ended(process, 0)
    (heard,) = np.load("near.npy")
    assert len(heard) == RATE and np.array_equal(heard[heard != 0], x)


def test_keys_and_python_change_live_parameters(loop):
    script = (
        "import hopline\nfrom hopline.tools import LiveRun\n"
        "with LiveRun(hopline.load('denoise', bypass=True), 'mic:pulse', 'python.wav', rate=48000, duration=2.5) as run:\n"
        "    run.wait(1)\n    run.set('bypass', False)\n    run.wait()\n"
    )
    ours, theirs = pty.openpty()
    with loop.speaking(noise(120 * RATE)):
        subprocess.run([*forked_python(), "-c", script], env=loop.environment, check=True)
        words = ("run", "denoise", "-i", "mic:pulse", "-o", "keys.wav", "--set", "bypass=true")
        command = [*HOPLINE, *words, *map(str, ROOMY)]
        with subprocess.Popen(
            command,
            env=loop.environment | {"TERM": "xterm", "COLUMNS": "100"},
            stdin=theirs,
            stderr=theirs,
        ) as process:
            os.close(theirs)
            for awaited, typed in (
                ("run +[1-3] s.*solver steps 0", b"b\t--"),
                ("run +[4-9] s.*gain -2 +bypass off", b"q"),
            ):
                shown = ""
                while not re.search(awaited, re.sub(r"\x1b\[[\d;?]*\w", "", shown), re.DOTALL):
                    shown += os.read(ours, 4096).decode(errors="ignore")
                os.write(ours, typed)
    assert process.returncode == 0
    for recording in (decode("python.wav")[0], decode("keys.wav")[0]):
        assert decibels(recording[-RATE // 2 :]) < decibels(recording[: RATE // 2]) - 15
