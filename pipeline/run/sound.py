"""The sound of a live run: its devices, and the real-time thread between them."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

from hopline.engine.engine import Engine
from hopline.engine.timed_feed import Profile
from hopline.errors import HoplineWarning
from hopline.graph.spec import Spec
from hopline.live import realtime
from hopline.live.budget import calibrate
from hopline.live.session import Session
from hopline.media import targets
from hopline.media.devices import Loudspeaker, Microphone
from hopline.media.reader import MediaReader
from hopline.media.timeline import Timed
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run import sound_inputs
from hopline.run.live_options import LiveOptions
from hopline.run.sound_devices import SoundDevices
from hopline.run.stamps import Stamps

_ZEROS_SECONDS = 2.0


class Sound:
    """Joins a graph's inputs and outputs of sound to a `Session`, which `run` then pumps."""

    def __init__(
        self,
        plan: Plan,
        sources: Mapping[str, sound_inputs.Source],
        sinks: Mapping[str, str],
        writes: Mapping[str, Callable[[Timed], None]],
        options: LiveOptions,
        least_latency: float,
        stopping: threading.Event,
        closing: ExitStack,
        profile: Profile | None,
    ) -> None:
        """`least_latency` is that of the pictures which the sound is to be played with."""
        self._stop, self._wakes = stopping, queue.SimpleQueue[None]()
        self._hinted = self._promoted = False
        master_port = sound_inputs.master_of(sources)
        master, slack = sources[master_port], options.slack
        self.microphone = master if isinstance(master, Microphone) else None
        """The master, if that is a device."""
        self._start = Fraction(0)
        if isinstance(master, MediaReader) and master.sound:
            self._start = max(master.sound.start, self._start)
        self._records_a_stream = sound_inputs.is_stream(master) and bool(writes)
        if slack is None and sound_inputs.is_stream(master):
            slack = sound_inputs.NETWORK_SLACK

        microphones = (each for each in sources.values() if isinstance(each, Microphone))
        self._devices = SoundDevices(microphones, options, stopping)
        self._loudspeaker: Loudspeaker | None = None
        specs = {port: sink.outputs["out"] for port, sink in plan.outputs.items()}
        playback = None
        for port, spec in specs.items():
            if targets.is_speaker(sinks.get(port, "")):
                self._loudspeaker = self._devices.add_speaker(sinks[port], spec, closing)
                playback = (port, self._loudspeaker.ring)
        engine = Engine(plan, live=True, threads=options.threads)
        allowance = calibrate(engine)
        closing.enter_context(realtime.quiet_interpreter())
        self._devices.start(closing)

        self.session = Session(
            engine,
            allowance,
            sound_inputs.ring_for(master, plan.inputs[master_port]),
            clocked=bool(self.microphone),
            followers={
                port: sound_inputs.follower_for(source, plan.inputs[port], master, options.slack)
                for port, source in sources.items()
                if port != master_port
            },
            playback=playback,
            recorders={port: self._recording(specs[port], write) for port, write in writes.items()},
            slack=slack,
            seconds=options.duration,
            least_latency=least_latency - sum(self._device_latencies()),
            profile=profile,
        )
        pacing = self.microphone or self._loudspeaker
        (pacing.ring if pacing else self.session.capture).wake = lambda: self._wakes.put(None)

    def _recording(self, spec: Spec, write: Callable[[Timed], None]) -> Callable[[Array], None]:
        stamps = Stamps(spec, self._start)

        def record(steps: Array) -> None:
            for item in stamps(steps):
                write(item)

        return record

    def _device_latencies(self) -> tuple[float, float]:
        """Those of the way in and of the way out."""
        return (
            self.microphone.latency if self.microphone else 0,
            self._loudspeaker.latency if self._loudspeaker else 0,
        )

    def captured(self) -> float:
        """The input's time of the sound that reaches the microphone now."""
        assert self.microphone
        now = self.microphone.ring.offsets[-1] + time.perf_counter() + self.microphone.latency
        return now - self.session.first_second

    def playhead(self) -> float:
        """The input's time of the sound that leaves the speaker now."""
        assert self.session.speaker and self._loudspeaker
        heard = self.session.speaker.playing(time.perf_counter()) - self._loudspeaker.latency
        return heard - self.session.first_second + float(self._start)

    def run(self) -> None:
        session = self.session
        with realtime.promoted() as self._promoted:
            while not self._stop.is_set() and not session.is_done:
                with contextlib.suppress(queue.Empty):
                    self._wakes.get(timeout=0.05)
                if self._wakes.empty():
                    session.pump()
            session.finish(self._records_a_stream)

    def watch_devices(self) -> None:
        session = self.session
        if (
            self.microphone
            and session.seconds > _ZEROS_SECONDS
            and not (session.figures.heard_anything or self._hinted)
        ):
            self._hinted = True
            message = (
                "the microphone gives only zeros. Unmute it, "
                "or allow this terminal to use it in the system's privacy settings"
            )
            warnings.warn(message, HoplineWarning, stacklevel=3)
        self._devices.watch(session.seconds)

    def report(self) -> dict[str, Any]:
        return self.session.report() | {
            "device_glitches": self._devices.glitches,
            "real_time_priority": self._promoted,
            "latency_ms": self.session.latency_ms(*self._device_latencies()),
        }

    def play_out(self) -> None:
        """Waits until the speaker has played what it was given."""
        speaker, device = self.session.speaker, self._loudspeaker
        if speaker and device and not device.stopped:
            time.sleep(max(speaker.seconds_ahead, 0) + 2 * device.latency)
