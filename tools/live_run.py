"""Runs a graph with a microphone or a speaker at one end, or both."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hopline.errors import HoplineError, HoplineWarning, RunError
from hopline.graph.graph import Graph
from hopline.live import realtime
from hopline.live.budget import calibrate
from hopline.live.figures import Trace
from hopline.live.rings import Capture
from hopline.live.session import Session
from hopline.nodes.media import devices
from hopline.nodes.media.reader import AudioReader
from hopline.nodes.media.virtual_mic import virtual_microphone
from hopline.runtime.closing import Closing
from hopline.runtime.engine import Engine
from hopline.tools.file_run import open_writers, refuse_clashes
from hopline.tools.file_threads import Recorder, Worker, feed

log = logging.getLogger("hopline")
_SETTLE_SECONDS = 0.6  # for the devices to find their pace, and show their jitter
_SILENT_DEVICE_SECONDS, _FIRST_CALL_SECONDS = 2.0, 5.0
_ZEROS_SECONDS = 2.0


class LiveRun(Closing):
    """`with LiveRun(graph, "mic", "speaker") as run:` is live until the block ends.

    Targets are those of `-i` and `-o`; `output` is a dict where the graph has several. The other
    arguments are the options of `hopline run`, with times in seconds.
    """

    def __init__(
        self,
        graph: Graph,
        input: str,
        output: str | Mapping[str, str],
        *,
        backend: str = "auto",
        duration: float | None = None,
        rate: int | None = None,
        channel: int | None = None,
        track: int | None = None,
        block: float = devices.DEFAULT_BLOCK_SECONDS,
        slack: float | None = None,
        reconnect: bool = False,
        force: bool = False,
        trace: bool = False,
    ) -> None:
        outputs = {graph.outputs[0]: output} if isinstance(output, str) else dict(output)
        speakers = [name for name, target in outputs.items() if devices.is_speaker(target)]
        if len(graph.inputs) > 1 or len(speakers) > 1 or set(outputs) != set(graph.outputs):
            raise HoplineError(
                "a live run takes one input, a target for each output, and at most one speaker.\n"
                "Use `split`, `merge` and `mix` inside the graph."
            )
        if not speakers and not devices.is_microphone(input):
            raise HoplineError(
                "a live run needs mic or speaker at one end.\nFor arrays, use process()."
            )
        files = {name: target for name, target in outputs.items() if name not in speakers}
        refuse_clashes({"": input}, list(files.values()))
        self._block, self._reconnect = block, reconnect
        self._stop, self._wakes = threading.Event(), queue.SimpleQueue[None]()
        self._devices: list[devices.Microphone | devices.Loudspeaker] = []
        self._workers: list[Worker] = []
        self._feeder: Worker | None = None
        self._hinted = self._promoted = False
        self._session: Session
        with ExitStack() as closing:
            source: devices.Microphone | AudioReader
            if devices.is_microphone(input):
                self._devices.append(source := devices.Microphone(input, rate, channel))
                capture, reader = source.ring, None
            else:
                source = reader = AudioReader(input, track)
                closing.callback(self._close_reader, reader)
                capture = Capture(int(reader.spec.rate), reader.spec.channels)
            plan = graph._plan_for({graph.inputs[0]: source.spec}, backend)
            playback = None
            for name in speakers:
                speaker = self._speaker(
                    outputs[name], plan.outputs[name].outputs["out"], rate, closing
                )
                playback = (name, speaker.ring)
            writers = open_writers(plan, files, reader, force, closing)
            engine = Engine(plan, live=True)
            allowance = calibrate(engine)
            closing.enter_context(realtime.quiet_interpreter())
            closing.callback(self._close_devices)
            self._start_devices()
            self._recorders = {
                name: Recorder(files[name], writer) for name, writer in writers.items()
            }
            self._session = session = Session(
                engine, allowance, capture, clocked=not reader, playback=playback,
                recorders=self._recorders, slack=slack, seconds=duration,
            )  # fmt: skip
            closing.callback(session.stream.close)
            session.trace = Trace() if trace else None
            self._glitches_before = self._glitches()
            self._workers += [recorder.worker for recorder in self._recorders.values()]
            (capture if not reader else self._devices[0].ring).wake = lambda: self._wakes.put(None)
            if reader:
                self._feeder = Worker("reader", lambda: self._feed(reader))
                self._workers.append(self._feeder)
            self._pump = Worker("real-time", self._run)
            self._closing = closing.pop_all()

    def _speaker(
        self, target: str, spec: Any, rate: int | None, closing: ExitStack
    ) -> devices.Loudspeaker:
        if spec.kind != "audio":
            raise HoplineError(f"{target} cannot play {spec.kind}.\nWrite it to a .npy file.")
        is_virtual = target.startswith("virtual-mic")
        if is_virtual:
            rate = int(spec.rate)
            closing.enter_context(virtual_microphone(rate))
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

    def _start_devices(self) -> None:
        starts = [device.ring.position for device in self._devices]
        for device in self._devices:
            device.start(self._block)
        deadline = time.monotonic() + _FIRST_CALL_SECONDS
        for device, start in zip(self._devices, starts, strict=True):
            while device.ring.position - start < _SETTLE_SECONDS / 2 * device.rate:
                if time.monotonic() > deadline:
                    raise HoplineError(
                        f"'{device.name}' opened, but moves no sound.\nSee `hopline doctor`."
                    )
                time.sleep(0.01)
        for device in self._devices:
            device.ring.offsets.append(device.ring.offsets[-1])
            while len(device.ring.offsets) > 1:  # those of starting up are not typical
                device.ring.offsets.popleft()
        time.sleep(_SETTLE_SECONDS)

    def _close_devices(self) -> None:
        for device in self._devices:
            device.close()

    def _glitches(self) -> int:
        return sum(device.ring.glitches for device in self._devices)

    def _feed(self, reader: AudioReader) -> None:
        session = self._session
        feed(reader.blocks(), session.capture, lambda: session.consumed, self._stop)
        session.end_at(session.capture.position)

    def _close_reader(self, reader: AudioReader) -> None:
        """Never under its thread, which a silent pipe can hold for ever."""
        if self._feeder:
            self._feeder.thread.join(0.5)
        if not self._feeder or not self._feeder.thread.is_alive():
            reader.close()

    def _run(self) -> None:
        self._promoted, session = realtime.promote_this_thread(), self._session
        while not self._stop.is_set() and not session.is_done:
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=0.1)
            if self._wakes.empty():
                session.pump()
        session.finish()

    def set(self, name: str, value: float) -> None:
        """Move a live parameter to `value`, ramped. Any thread may call this."""
        self._session.stream.set(name, value)

    def wait(self, seconds: float | None = None) -> bool:
        """Watch over the run until it ends, or for this long. Returns whether it has ended."""
        until = time.monotonic() + (float("inf") if seconds is None else seconds)
        while True:
            self._pump.thread.join(max(min(until - time.monotonic(), 0.1), 0))
            self._raise_failures()
            if not self._pump.thread.is_alive():
                return True
            self._watch_devices()
            if time.monotonic() >= until:
                return False

    def _raise_failures(self) -> None:
        for worker in (self._pump, *self._workers):
            if error := worker.error:
                worker.error = None
                raise error

    def _watch_devices(self) -> None:
        session = self._session
        listening = isinstance(self._devices[0], devices.Microphone)
        if (
            listening
            and session.seconds > _ZEROS_SECONDS
            and not (session.figures.heard_anything or self._hinted)
        ):
            self._hinted = True
            message = (
                "the microphone gives only zeros. Unmute it, "
                "or allow this terminal to use it in the system's privacy settings"
            )
            warnings.warn(message, HoplineWarning, stacklevel=3)
        if lost := self._lost_device():
            if not self._reconnect:
                raise RunError(
                    f"'{lost}' stopped after {session.seconds:.1f} s.\n"
                    "Pass --reconnect to wait for it."
                )
            log.info("'%s' is gone. Waiting for it.", lost)
            self._wait_for_devices()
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
            self._close_devices()
            time.sleep(0.5)
            with contextlib.suppress(HoplineError, devices.portaudio().PortAudioError):
                devices.rescan()
                self._start_devices()
                return

    def report(self) -> dict[str, Any]:
        """What `--report` writes."""
        latencies = {device.side: device.latency for device in self._devices}
        return self._session.report() | {
            "device_glitches": self._glitches() - self._glitches_before,
            "real_time_priority": self._promoted,
            "latency_ms": self._session.latency_ms(
                latencies.get("input", 0), latencies.get("output", 0)
            ),
            "regions": self._session.engine.plan.as_json()["regions"],
        }

    def close(self) -> None:
        """Drain the graph, let the speaker finish, and keep every recording."""
        with self._closing, ExitStack() as keeping:
            for recorder in self._recorders.values():
                keeping.callback(recorder.finish)
            self._recorders = {}
            self._stop.set()
            self._pump.thread.join()
            if (speaker := self._session.speaker) and not self._devices[-1].stopped:
                time.sleep(max(speaker.seconds_ahead, 0) + 2 * self._devices[-1].latency)
        self._raise_failures()
