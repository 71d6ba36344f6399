"""Two microphones with clocks of their own, in simulated time."""

import heapq

import numpy as np
import pytest

import hopline
from hopline.engine.engine import Engine
from hopline.live.budget import Allowance
from hopline.live.follower import DeviceFollower, Follower
from hopline.live.rings import Capture
from hopline.live.session import Session

from support.graphs import noise

GRAPH = """
version: 1
overload: %s
nodes:
  near: {type: audio_in}
  far: {type: audio_in}
  near_out: {type: audio_out, from: near}
  far_out: {type: audio_out, from: far}
"""
HERTZ = 3  # a period long enough to read any offset from its phase
RATES = {"near": 8000, "far": 6000}


class Microphones:
    """Both hear one tone. The clock of `far` is `ppm` faster, and callbacks come a little late."""

    def __init__(self, folder, ppm=0, overload="conceal", follower=None):
        (path := folder / "two.yaml").write_text(GRAPH % overload)
        self.now, self.session, self._rng = 0.0, None, np.random.default_rng(0)
        self.rings = {port: Capture(rate, 1, lambda: self.now) for port, rate in RATES.items()}
        self._speeds = {"near": RATES["near"], "far": RATES["far"] * (1 + ppm / 1e6)}
        self._blocks = {"near": 160, "far": 174}
        self._due = [(0.0, "near", 0), (0.0, "far", 0)]
        self.deaf_until = dict.fromkeys(RATES, 0.0)
        self.heard = {"near_out": [], "far_out": []}
        self.run(1)
        self.session = Session(
            Engine(hopline.load(path).plan_at(RATES, 1, "native"), live=True),
            Allowance(0.001, {0: 0.001}),
            self.rings["near"],
            followers={"far": follower or DeviceFollower(self.rings["far"], slack=None)},
            recorders={port: chunks.append for port, chunks in self.heard.items()},
            clock=lambda: self.now,
        )

    def run(self, seconds):
        until = self.now + seconds
        while self._due[0][0] < until:
            self.now, port, end = heapq.heappop(self._due)
            size, speed = self._blocks[port], self._speeds[port]
            if self.now >= self.deaf_until[port]:
                times = np.arange(end - size, end) / speed
                self.rings[port].write(0.5 * np.sin(2 * np.pi * HERTZ * times)[:, None])
            comes_at = (end + size) / speed + self._rng.uniform(0, 0.002)
            heapq.heappush(self._due, (comes_at, port, end + size))
            if self.session and port == "near":
                self.session.pump()

    def sound(self, port):
        return np.concatenate(self.heard[f"{port}_out"], 1)[0]

    def offset(self):
        """The seconds by which the graph's `far` was ahead of its `near`, over the last second."""
        near, far = (np.fft.rfft(self.sound(port)[-rate:])[HERTZ] for port, rate in RATES.items())
        return np.angle(far / near) / (2 * np.pi * HERTZ)

    def report(self):
        return self.session.report()["followers"]["far"]


@pytest.mark.parametrize("ppm", [0, 200, -200])
def test_a_second_device_stays_in_step_whatever_its_clock_and_rate(ppm, tmp_path):
    room = Microphones(tmp_path, ppm)
    for _ in range(6):
        room.run(15)
        assert abs(room.offset()) < 0.002
    assert abs(room.offset()) < 0.0005
    assert room.report() == {"late_seconds": 0, "drift_ppm": pytest.approx(ppm, abs=20)}
    assert len(room.sound("far")) == len(room.sound("near")) * 3 // 4
    assert abs(np.diff(room.sound("far")[100:])).max() < 0.002  # no sample is lost or repeated


def test_a_late_device_is_silent_holds_up_nothing_and_comes_back_in_step(tmp_path):
    room = Microphones(tmp_path)
    room.run(2)
    room.deaf_until["far"] = room.now + 1
    room.run(0.9)
    assert not room.sound("far")[-3000:].any()
    assert room.session.seconds == pytest.approx(2.9, abs=0.1)
    room.run(2.5)
    assert abs(room.offset()) < 0.002
    assert 0.9 < room.report()["late_seconds"] < 1.7 and room.session.figures.dropouts == 1
    assert abs(np.diff(room.sound("near"))).max() < 0.002


def test_it_comes_back_in_step_after_the_master_has_lost_sound(tmp_path):
    room = Microphones(tmp_path)
    room.run(2)
    room.deaf_until["near"] = room.now + 0.4
    room.run(2.5)
    assert abs(room.offset()) < 0.002


def test_the_wait_for_it_is_counted_as_latency(tmp_path):
    room = Microphones(tmp_path)
    room.run(1)
    held = (room.rings["near"].position - room.session.consumed) / RATES["near"]
    assert room.session.latency_ms(0, 0)["buffering"] == pytest.approx(1000 * held) != 0


def test_the_fail_policy_names_the_late_input(tmp_path):
    room = Microphones(tmp_path, overload="fail")
    room.deaf_until["far"] = room.now + 1
    with pytest.raises(hopline.RunError, match="input 'far' was late"):
        room.run(1)


def test_a_file_follows_at_the_masters_pace_and_loses_nothing_when_it_is_late(tmp_path):
    ring, x = Capture(RATES["far"], 1), noise(6000)
    room = Microphones(tmp_path, follower=(follower := Follower(ring)))
    ring.write(x[:3000, None])
    room.run(1)
    ring.write(x[3000:, None])
    follower.has_ended = True
    room.run(1)
    heard = room.sound("far")
    assert np.array_equal(heard[heard != 0], x)
    assert room.report()["late_seconds"] == pytest.approx(0.5, abs=0.05)
