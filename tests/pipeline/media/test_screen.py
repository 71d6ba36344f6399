"""When a window or a virtual camera draws each frame."""

import queue
import threading
from fractions import Fraction
from types import SimpleNamespace

import pytest

from hopline.media import screen
from hopline.media.timeline import Timed


class Recorded(screen.Screen):
    """Each frame's pixels are its number."""

    def __init__(self):
        self.drawn, self.may_go_on = queue.Queue(), threading.Event()
        super().__init__("test")

    def _draw(self, pixels):
        self.drawn.put(pixels)
        self.may_go_on.wait()

    def show_number(self, number, in_seconds=0):
        self.show(Timed("video", number, Fraction(number)), in_seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(screen, "time", clock)
    return clock


def test_frames_wait_for_sound_that_is_seconds_late(clock):
    shown, waiting = Recorded(), 300
    shown.may_go_on.set()
    for number in range(waiting + 20):
        clock.now = number
        shown.show_number(number, in_seconds=waiting)
        if number >= waiting:
            assert shown.drawn.get(timeout=10) == number - waiting
    shown.close()
    assert shown.dropped == 0


def test_a_screen_that_is_stuck_keeps_only_the_newest_frame_that_is_due(clock):
    shown = Recorded()
    shown.show_number(0)
    assert shown.drawn.get(timeout=10) == 0
    for number in range(1, 11):
        shown.show_number(number)
    assert shown.dropped == 9
    shown.may_go_on.set()
    shown.close()
    assert list(shown.drawn.queue) == [10]
