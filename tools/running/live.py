"""Runs a graph with a device or the network at one end, or both."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError, RunError
from hopline.graph.graph import Graph
from hopline.graph.parts import by_kind
from hopline.graph.plan import Plan
from hopline.nodes.media import devices, targets
from hopline.nodes.media.camera import Camera
from hopline.nodes.media.formats import Encoding
from hopline.nodes.media.network import Network
from hopline.nodes.media.reader import MediaReader
from hopline.nodes.media.timeline import Timed
from hopline.nodes.media.window import Window
from hopline.runtime.closing import Closing
from hopline.runtime.controls import Controls
from hopline.tools.running.binding import bind
from hopline.tools.running.clashes import refuse_clashes
from hopline.tools.running.inputs import Capturing, Inputs
from hopline.tools.running.outputs import Outputs
from hopline.tools.running.pictures import Pictures
from hopline.tools.running.sound import Sound, SoundOptions
from hopline.tools.running.threads import Recorder, Worker

log = logging.getLogger("hopline")
_READ_AHEAD_SECONDS = 1.0  # of a file, whose tracks lie in it that far apart
_BURST_SECONDS = 1.0  # that a recording of the network may lag by before it drops frames


class LiveRun(Closing):
    """`with LiveRun(graph, "mic", "speaker") as run:` is live until the block ends.

    Targets are those of `-i` and `-o`: one, a list, or a dict by port. The other arguments are the
    options of `hopline run`, with times in seconds.
    """

    def __init__(
        self,
        graph: Graph,
        input: str | Sequence[str] | Mapping[str, str],
        output: str | Sequence[str] | Mapping[str, str],
        *,
        backend: str = "auto",
        start: float = 0,
        duration: float | None = None,
        rate: int | None = None,
        channel: int | None = None,
        track: int | None = None,
        size: tuple[int, int] | None = None,
        block: float = devices.DEFAULT_BLOCK_SECONDS,
        slack: float | None = None,
        reconnect: bool = False,
        timeout: float = targets.DEFAULT_TIMEOUT,
        ca_file: str | Path | None = None,
        codec: Sequence[str] = (),
        quality: int | None = None,
        bit_rate: int | None = None,
        allow_loss: Sequence[str] = (),
        force: bool = False,
        trace: bool = False,
    ) -> None:
        sources, sinks = bind(graph, input, "-i"), bind(graph, output, "-o")
        if not any(map(targets.is_live, (*sources.values(), *sinks.values()))):
            raise HoplineError(
                "a live run needs a device or a URL at one end.\nFor arrays, use process()."
            )
        if any(
            targets.is_array(t) or graph._kinds(port) == ("tokens",) for port, t in sources.items()
        ):
            raise HoplineError(
                "a live run reads only sound and pictures.\n"
                "Write to - instead, and pipe that into:  hopline run copy -i - -o speaker"
            )
        refuse_clashes(graph, sources, sinks.values())
        self._network, losses = Network(timeout, reconnect, ca_file), tuple(allow_loss)
        how = Capturing(track, start, rate, channel, size, self._network, duration, losses)
        self.sinks = sinks
        self._last = math.inf if duration is None else duration
        self._stop, self._began = threading.Event(), time.perf_counter()
        self._windows: list[Window] = []
        self._feeds: dict[Any, Worker] = {}
        self._picture_thread: Worker | None = None
        with ExitStack() as closing:
            self._inputs = inputs = Inputs(graph, sources, sinks, how, closing)
            self.plan = plan = inputs.plan(backend)
            parts = by_kind(plan)
            files = {port: t for port, t in sinks.items() if not targets.device_kind(t)}
            _require_fitting_devices(plan, sinks)
            encoding = Encoding(
                (codec,) if isinstance(codec, str) else (*codec,),
                quality,
                bit_rate,
                allowed_losses=losses,
            )
            self._outputs = outputs = Outputs(plan, files, inputs, force, encoding, how, closing)
            self._recorders = {t: Recorder(targets.shown(t), w) for t, w in outputs.writers.items()}
            closing.callback(self._end_recorders)
            self.pictures = self._open_pictures(parts.get("video"), sinks, closing)
            self.sound: Sound | None = None
            if part := parts.get("audio"):
                source = inputs.sources[next(iter(part.inputs))]
                options = SoundOptions(
                    rate, block, slack, reconnect, duration, trace, self._sound_waits
                )
                writes: dict[str, Callable[[Timed], None]] = {
                    p: self._recorders[t] for p, t in files.items() if p in part.outputs
                }
                for bridge in part.outputs.keys() - sinks.keys():
                    assert self.pictures
                    writes[bridge] = functools.partial(self.pictures.tell, bridge)
                self.sound = Sound(part, source, sinks, writes, options, closing)
            streams = [
                self.sound and self.sound.session.stream,
                self.pictures and self.pictures.stream,
            ]
            ramps = {n: ramp for s in streams if s for n, ramp in s._engine.ramps(0).items()}
            self.controls = Controls(plan, ramps)
            outputs.keep_recordings()
            self._start_threads()
            self._closing = closing.pop_all()

    def _open_pictures(
        self, plan: Plan | None, sinks: Mapping[str, str], closing: ExitStack
    ) -> Pictures | None:
        self._sound_waits = 0.0
        if not plan:
            return None
        source = next(
            self._inputs.sources[port] for port in plan.inputs if port in self._inputs.sources
        )
        is_shown = any(map(targets.is_window, sinks.values()))
        self._is_camera = isinstance(source, Camera)
        is_recording = not self._is_camera and source.demuxer.is_network and not is_shown
        pictures = Pictures(plan, _BURST_SECONDS * is_recording)
        closing.callback(pictures.stream.close)
        self._picture_sinks: dict[str, Callable[[Timed], None]] = {}
        for port, sink in plan.outputs.items():
            if targets.is_window(sinks[port]):
                window = Window(f"Hopline: {plan.definition.path.stem}", sink.outputs["out"])
                self._windows.append(window)
                closing.callback(window.close)
                self._picture_sinks[port] = self._showing(window)
            else:
                self._picture_sinks[port] = self._recorders[sinks[port]]
        if self._is_camera and is_shown:
            self._sound_waits = pictures.latency
        return pictures

    def _showing(self, window: Window) -> Callable[[Timed], None]:
        return lambda frame: window.show(frame.data, max(frame.seconds - self._playhead(), 0))

    def _playhead(self) -> float:
        """The input's time that is now being played. What comes live, with no speaker, is due."""
        if self.sound and self.sound.session.speaker:
            return self.sound.playhead()
        reader = self._inputs.first_reader
        is_file = reader and not reader.demuxer.is_network
        return time.perf_counter() - self._began if is_file else math.inf

    def _start_threads(self) -> None:
        self._began = time.perf_counter()
        if pictures := self.pictures:
            playhead = (lambda: math.inf) if self._is_camera else self._playhead
            self._picture_thread = Worker(
                "pictures", lambda: pictures.run(playhead, self._picture_sinks)
            )
        for source in dict.fromkeys(self._inputs.sources.values()):
            if isinstance(source, Camera | MediaReader):
                self._feeds[source] = Worker("reader", lambda source=source: self._feed(source))  # type: ignore[misc]

    def _feed(self, source: Camera | MediaReader) -> None:
        kinds = {
            x.kind for port, x in self._inputs.specs.items() if self._inputs.sources[port] is source
        }
        try:
            if isinstance(source, Camera):
                self._watch(source)
            else:
                self._read(source, kinds)
        finally:
            if self.pictures and "video" in kinds:
                self.pictures.end()
            if self.sound and "audio" in kinds:
                self.sound.end()

    def _watch(self, camera: Camera) -> None:
        assert self.pictures
        while not self._stop.is_set():
            if (pixels := camera.read()) is None:
                self._wait_for(camera)
                continue
            has_microphone = self.sound and self.sound.has_microphone
            now = (
                self.sound.captured()
                if self.sound and has_microphone
                else time.perf_counter() - self._began
            )
            if now >= self._last:
                return
            self.pictures.offer(Timed("video", pixels, Fraction(round(max(now, 0) * 1e5), 10**5)))

    def _wait_for(self, camera: Camera) -> None:
        if not self._network.reconnect:
            raise RunError(f"{camera.name} stopped.\nPass --reconnect to wait for it.")
        log.info("%s is gone. Waiting for it.", camera.name)
        while camera.open() is None:
            if self._stop.wait(0.3):
                return
        log.info("%s is back.", camera.name)

    def _read(self, reader: MediaReader, kinds: set[str]) -> None:
        is_played = self.pictures or (self.sound and self.sound.session.speaker)
        lead = _READ_AHEAD_SECONDS if is_played else 0.1
        for item in reader.items():
            is_frame = item.kind == "video" and item.kind in kinds
            while (is_frame and self.pictures and self.pictures.is_full) or (
                not reader.demuxer.is_network
                and item.seconds > self._playhead() + lead
                and not self._is_starved(kinds)
            ):
                if self._stop.wait(0.005):
                    return
            if self._stop.is_set() or item.seconds > self._last + lead:
                return
            if item.seconds >= self._last:
                continue
            if item.kind not in kinds:
                for target in self._outputs.passing[item.kind]:
                    self._recorders[target](item)
            elif self.pictures and is_frame:
                self.pictures.offer(item)
            elif self.sound:
                self.sound.feed(item.data, self._stop)

    def _is_starved(self, kinds: set[str]) -> bool:
        """A speaker without sound stops the playhead, so reading must not wait for that."""
        return bool(self.sound and "audio" in kinds and self.sound.wants_input)

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter to `value`, ramped. Any thread may call this."""
        self.controls.set(name, value)

    @property
    def _computing(self) -> list[Worker]:
        return [each for each in (self.sound and self.sound.pump, self._picture_thread) if each]

    def wait(self, seconds: float | None = None) -> bool:
        """Watch over the run until it ends, or for this long. Returns whether it has ended."""
        until = time.monotonic() + (math.inf if seconds is None else seconds)
        while True:
            running = [worker.thread for worker in self._computing if worker.thread.is_alive()]
            for thread in running[:1]:
                thread.join(max(min(until - time.monotonic(), 0.1), 0))
            self._raise_failures()
            if not running or any(window.was_closed for window in self._windows):
                return True
            if self.sound:
                self.sound.watch_devices()
            if time.monotonic() >= until:
                return False

    def _raise_failures(self) -> None:
        writers = (recorder.worker for recorder in self._recorders.values())
        for worker in (*self._computing, *self._feeds.values(), *writers):
            if error := worker.error:
                worker.error = None
                raise error

    def report(self) -> dict[str, Any]:
        """What `--report` writes."""
        figures: dict[str, Any] = self.sound.report() if self.sound else {}
        if pictures := self.pictures:
            video = pictures.report()
            video["dropped_frames"] += sum(each.dropped for each in self._recorders.values())
            alone = {
                "seconds": round(pictures.seconds, 3),
                "hops": video["frames"],
                "late_hops": video["dropped_frames"],
                "dropouts": 0,
                "hop_ms": video["frame_ms"],
                "latency_ms": {"total": video["latency_ms"]},
            }
            figures = (figures or alone) | {"video": video}
        readers = (each for each in self._feeds if isinstance(each, MediaReader))
        return figures | {
            "reconnections": sum(reader.demuxer.reconnections for reader in readers),
            "regions": self.plan.as_json()["regions"],
        }

    def _end_recorders(self) -> None:
        for recorder in self._recorders.values():
            recorder.end()

    def close(self) -> None:
        """Drain the graph, let the speaker finish, and keep every recording."""
        if self._stop.is_set():
            return
        with self._closing, ExitStack() as keeping:
            for recorder in self._recorders.values():
                keeping.callback(recorder.finish)
            self._stop.set()
            for source, feed in self._feeds.items():
                if isinstance(source, MediaReader):
                    source.demuxer.stop.set()
                feed.thread.join(0.5)  # a silent pipe or sender can hold it for long
                if feed.thread.is_alive():
                    self._inputs.busy.add(source)
            if self.pictures and self._picture_thread:
                self.pictures.end(at_once=True)
                self._picture_thread.thread.join()
            if self.sound:
                self.sound.drain()
        self._raise_failures()


def _require_fitting_devices(plan: Plan, sinks: Mapping[str, str]) -> None:
    if sum(map(targets.is_speaker, sinks.values())) > 1:
        raise HoplineError("a live run has at most one speaker.\nUse `mix` inside the graph.")
    for port, target in sinks.items():
        kind = plan.outputs[port].outputs["out"].kind
        if targets.device_kind(target) not in (None, kind):
            raise HoplineError(f"{targets.shown(target)} cannot play {kind}.\nWrite it to a file.")
