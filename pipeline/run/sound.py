"""The sound of a live run: its devices, and the real-time thread between them."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from hopline.engine.engine import Engine
from hopline.engine.failures import cause_of
from hopline.errors import HoplineError, HoplineWarning, RunError
from hopline.graph.spec import Spec
from hopline.live import realtime
from hopline.live.budget import calibrate
from hopline.live.figures import Trace
from hopline.live.rings import Capture
from hopline.live.session import Session
from hopline.media import devices, targets
from hopline.media.reader import MediaReader
from hopline.media.timeline import Timed
from hopline.media.virtual_mic import virtual_microphone
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run.outputs import Stamps

log = logging.getLogger("hopline")
_SETTLE_SECONDS = 0.6  # for the devices to find their pace, and show their jitter
_SILENT_DEVICE_SECONDS, _FIRST_CALL_SECONDS = 2.0, 5.0
_CLOSE_SECONDS, _LAST_CLOSE_SECONDS = 1.0, 0.4  # for devices to close: to reconnect, and at the end
_ZEROS_SECONDS = 2.0
_MOST_WAITING_SECONDS, _LEAST_WAITING_SECONDS = 4, 0.3  # of a file's or a stream's sound
_NETWORK_SLACK = 0.3


@dataclass(frozen=True)
class SoundOptions:
    rate: int | None
    block: float
    slack: float | None
    reconnect: bool
    duration: float | None
    trace: bool
    least_latency: float
    """That of the pictures which the sound is to be played with."""


class Sound:
    def __init__(
        self,
        plan: Plan,
        source: devices.Microphone | MediaReader,
        sinks: Mapping[str, str],
        writes: Mapping[str, Callable[[Timed], None]],
        options: SoundOptions,
        stopping: threading.Event,
        closing: ExitStack,
    ) -> None:
        self._options, self._stop, self._wakes = options, stopping, queue.SimpleQueue[None]()
        self._devices: list[devices.Microphone | devices.Loudspeaker] = []
        self._hinted = self._promoted = False
        self.has_microphone = isinstance(source, devices.Microphone)
        is_stream = isinstance(source, MediaReader) and source.demuxer.is_network
        self._records_a_stream = is_stream and bool(writes)
        (spec,), slack, self._start = plan.inputs.values(), options.slack, Fraction(0)
        if isinstance(source, devices.Microphone):
            self._devices.append(source)
            capture = source.ring
        else:
            capture = Capture(int(spec.rate), spec.channels)
            self._start = max(source.sound.start, self._start) if source.sound else self._start
            slack = _NETWORK_SLACK if slack is None and is_stream else slack
        specs = {port: sink.outputs["out"] for port, sink in plan.outputs.items()}
        playback = None
        for port in (port for port in specs if targets.is_speaker(sinks.get(port, ""))):
            playback = (port, self._speaker(sinks[port], specs[port], options.rate, closing).ring)
        engine = Engine(plan, live=True)
        allowance = calibrate(engine)
        closing.enter_context(realtime.quiet_interpreter())
        closing.callback(devices.close_all, self._devices, _LAST_CLOSE_SECONDS)
        self._start_devices(threading.Event())
        recorders = {port: self._recording(specs[port], write) for port, write in writes.items()}
        self.session = session = Session(
            engine, allowance, capture, clocked=self.has_microphone, playback=playback,
            recorders=recorders, slack=slack, seconds=options.duration,
            least_latency=options.least_latency - sum(device.latency for device in self._devices),
        )  # fmt: skip
        session.trace = Trace() if options.trace else None
        self._glitches_before = self._glitches()
        (self._devices[0].ring if self._devices else capture).wake = lambda: self._wakes.put(None)

    def _recording(self, spec: Spec, write: Callable[[Timed], None]) -> Callable[[Array], None]:
        stamps = Stamps(spec, self._start)

        def record(steps: Array) -> None:
            for item in stamps(steps):
                write(item)

        return record

    def _speaker(
        self, target: str, spec: Spec, rate: int | None, closing: ExitStack
    ) -> devices.Loudspeaker:
        is_virtual = target.startswith("virtual-mic")
        if is_virtual:
            rate = int(spec.rate)
            closing.enter_context(virtual_microphone(rate, min(spec.channels, 2)))
        speaker = devices.Loudspeaker(
            "speaker:pulse" if is_virtual else target, spec.channels, rate
        )
        if self._devices and not is_virtual and speaker.may_be_heard_by_a_microphone:
            message = (
                "if the microphone can hear the speaker, there will be feedback. Use headphones"
            )
            warnings.warn(message, HoplineWarning, stacklevel=3)
        self._devices.append(speaker)
        return speaker

    def _start_devices(self, give_up: threading.Event) -> None:
        starts = [device.ring.position for device in self._devices]
        for device in self._devices:
            device.start(self._options.block)
        deadline = time.monotonic() + _FIRST_CALL_SECONDS
        for device, start in zip(self._devices, starts, strict=True):
            while device.ring.position - start < _SETTLE_SECONDS / 2 * device.rate:
                if time.monotonic() > deadline:
                    raise HoplineError(
                        f"'{device.name}' opened, but moves no sound.\nSee `hopline doctor`."
                    )
                if give_up.wait(0.01):
                    return
        for device in self._devices:
            device.ring.offsets.append(device.ring.offsets[-1])
            while len(device.ring.offsets) > 1:  # those of starting up are not typical
                device.ring.offsets.popleft()
        if self._devices:
            give_up.wait(_SETTLE_SECONDS)

    def _glitches(self) -> int:
        return sum(device.ring.glitches for device in self._devices)

    @property
    def _waiting_seconds(self) -> float:
        return (self.session.capture.position - self.session.consumed) / self.session.capture.rate

    @property
    def wants_input(self) -> bool:
        return bool(self.session.speaker) and self._waiting_seconds < _LEAST_WAITING_SECONDS

    def feed(self, block: Array) -> None:
        while self._waiting_seconds > _MOST_WAITING_SECONDS and not self.session.is_done:
            if self._stop.wait(0.05):
                return
        self.session.capture.write(block.T)

    def end(self) -> None:
        self.session.end_at(self.session.capture.position)

    def captured(self) -> float:
        """The input's time of the sound that reaches the microphone now."""
        session = self.session
        now = session.capture.offsets[-1] + time.perf_counter() + self._devices[0].latency
        return now - session.first_second

    def playhead(self) -> float:
        """The input's time of the sound that leaves the speaker now."""
        assert self.session.speaker
        heard = self.session.speaker.playing(time.perf_counter()) - self._devices[-1].latency
        return heard - self.session.first_second + float(self._start)

    def run(self) -> None:
        self._promoted, session = realtime.promote_this_thread(), self.session
        while not self._stop.is_set() and not session.is_done:
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=0.05)
            if self._wakes.empty():
                session.pump()
        session.finish(self._records_a_stream)

    def watch_devices(self) -> None:
        session = self.session
        if (
            self.has_microphone
            and session.seconds > _ZEROS_SECONDS
            and not (session.figures.heard_anything or self._hinted)
        ):
            self._hinted = True
            message = (
                "the microphone gives only zeros. Unmute it, "
                "or allow this terminal to use it in the system's privacy settings"
            )
            warnings.warn(message, HoplineWarning, stacklevel=3)
        for device in self._devices:
            if device.error:
                raise RunError(f"'{device.name}' failed: {cause_of(device.error)}")
        if lost := self._lost_device():
            if not self._options.reconnect:
                raise RunError(
                    f"'{lost}' stopped after {session.seconds:.1f} s.\n"
                    "Pass --reconnect to wait for it."
                )
            log.info("'%s' is gone. Waiting for it.", lost)
            self._wait_for_devices()
            if not self._stop.is_set():
                log.info("'%s' is back.", lost)

    def _lost_device(self) -> str | None:
        def silent() -> list[str]:
            now = time.perf_counter()
            return [
                d.name
                for d in self._devices
                if d.stopped or now - d.ring.last_call > _SILENT_DEVICE_SECONDS
            ]

        if silent():
            time.sleep(0.2)  # this whole process may just have woken from a pause
        return next(iter(silent()), None)

    def _wait_for_devices(self) -> None:
        while not self._stop.is_set():
            devices.close_all(self._devices, _CLOSE_SECONDS)
            if self._stop.wait(0.5):
                return
            with contextlib.suppress(HoplineError, devices.portaudio().PortAudioError):
                devices.rescan()
                self._start_devices(self._stop)
                return

    def report(self) -> dict[str, Any]:
        latencies = {device.side: device.latency for device in self._devices}
        return self.session.report() | {
            "device_glitches": self._glitches() - self._glitches_before,
            "real_time_priority": self._promoted,
            "latency_ms": self.session.latency_ms(
                latencies.get("input", 0), latencies.get("output", 0)
            ),
        }

    def play_out(self) -> None:
        """Waits until the speaker has played what it was given."""
        if (speaker := self.session.speaker) and not self._devices[-1].stopped:
            time.sleep(max(speaker.seconds_ahead, 0) + 2 * self._devices[-1].latency)
