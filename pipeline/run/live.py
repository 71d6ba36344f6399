"""Runs a graph with a device or the network at one end, or both."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.engine.controls import Controls
from hopline.errors import HoplineError, RunError
from hopline.events import Event
from hopline.media import targets
from hopline.media.camera import Camera
from hopline.media.reader import MediaReader
from hopline.run.binding import Targets, bind
from hopline.run.clashes import refuse_clashes
from hopline.run.ending import drain_graph, finish_recordings
from hopline.run.inputs import Inputs
from hopline.run.live_options import LiveOptions
from hopline.run.rig import Rig
from hopline.run.sound_inputs import Inlet
from hopline.run.supplier import Supplier
from hopline.run.threads import Threads
from hopline.runtime.closing import Closing

_WATCH_SECONDS, _READER_SECONDS = 0.05, 0.15
_LOST_STREAM_SECONDS = 10  # to record what had arrived before a stream broke off


class LiveRun(Closing):
    """`with LiveRun(graph, "mic", "speaker") as run:` is live until the block ends.

    `input` and `output` take the targets of `hopline run`: one, a list, or a dict by port. The
    keyword arguments are that command's other options, with times in seconds: see `LiveOptions`.
    `on_event` is called with each event as it comes, on one of the run's threads.
    """

    def __init__(
        self,
        graph: Graph,
        input: Targets,
        output: Targets = (),
        *,
        on_event: Callable[[Event], None] | None = None,
        **options: Any,
    ) -> None:
        chosen = LiveOptions(**options)
        sources, self.sinks = bind(graph, input, "input"), bind(graph, output, "output")
        _require_live_targets(graph, sources, self.sinks)
        refuse_clashes(graph, sources, self.sinks.values(), [tap.file for tap in chosen.taps])
        self._threads = Threads()
        with ExitStack() as closing, ExitStack() as undo:
            inputs = Inputs(graph, sources, self.sinks, chosen.for_inputs(), closing)
            self._rig = rig = Rig(inputs, self.sinks, chosen, self._threads, closing, undo)
            ramps = {name: ramp for feed in rig.feeds for name, ramp in feed.ramps.items()}
            self.controls = Controls(rig.plan, ramps)
            if self._threads.failure:
                raise self._threads.failure
            rig.outputs.keep_recordings()
            undo.pop_all()
            self._closing = closing.pop_all()
        self.plan, self.sound, self.pictures = rig.plan, rig.sound, rig.pictures
        self._readers: dict[Camera | MediaReader, threading.Thread] = {}
        self._computing: list[threading.Thread] = []
        self._is_closed = self._has_raised = False
        for port, target in self.sinks.items():
            if on_event and graph.kinds(port) == ("events",):
                rig.recorders[target].hand_events_to(on_event)
        self._start_threads()

    def _start_threads(self) -> None:
        rig, start = self._rig, self._threads.start
        rig.began = time.perf_counter()
        for target, recorder in rig.recorders.items():
            recorder.start(self._subject_of(target))
        if self.sound:
            close = self.sound.session.feed.close
            self._computing.append(start("real-time", "the sound", self.sound.run, close))
        if self.pictures:
            close = self.pictures.feed.close
            self._computing.append(start("pictures", "the pictures", rig.run_pictures, close))
        for source in dict.fromkeys(rig.inputs.sources.values()):
            if isinstance(source, Camera | MediaReader):
                supply = functools.partial(self._supply, source)
                self._readers[source] = start("reader", f"reading {source.name}", supply)

    def _subject_of(self, target: str) -> str:
        """A node may work out its events on another thread, and then fails where they are read."""
        for sink in (self.plan.outputs[port] for port, t in self.sinks.items() if t == target):
            if sink.outputs["out"].kind == "events":
                return f"node '{sink.sources['in'].node}'"
        return f"writing {targets.shown(target)}"

    def _supply(self, source: Camera | MediaReader) -> None:
        """The work of one source's thread."""
        rig, inputs, stopping = self._rig, self._rig.inputs, self._threads.stopping
        ports = {x.kind: port for port, x in inputs.specs.items() if inputs.sources[port] is source}
        inlet = None
        if self.sound and "audio" in ports:
            inlet = Inlet(self.sound.session, ports["audio"], stopping)
        pictures = self.pictures if "video" in ports else None
        duration = math.inf if inputs.options.duration is None else inputs.options.duration
        supplier = Supplier(inlet, pictures, stopping, duration)
        if isinstance(source, Camera):
            supplier.film(source, rig.camera_time, inputs.options.network.reconnect)
            return
        passing = {
            kind: [rig.recorders[target] for target in takers]
            for kind, takers in rig.outputs.passing.items()
        }
        try:
            supplier.read(source, rig.playhead, passing, [*rig.recorders.values()])
        except RunError as error:
            self._threads.fail(error, _LOST_STREAM_SECONDS)

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter to `value`, ramped. Any thread may call this."""
        self.controls.set(name, value)

    def load_weights(self, node: str, path: str | Path) -> None:
        """As `Stream.load_weights`. The run goes on meanwhile, and any thread may call this."""
        feeds = self._rig.feeds
        feed = next((each for each in feeds if node in each.engine.plan.nodes), feeds[0])
        feed.load_weights(node, path)

    def wait(self, seconds: float | None = None) -> bool:
        """Watch over the run until it ends, or for this long. Returns whether it has ended."""
        until = time.monotonic() + (math.inf if seconds is None else seconds)
        while True:
            has_ended = self._has_ended()
            self._raise_failure()
            if has_ended or time.monotonic() >= until:
                return has_ended
            time.sleep(max(min(until - time.monotonic(), _WATCH_SECONDS), 0))

    def _has_ended(self) -> bool:
        if self._threads.stopping.is_set() or any(each.was_closed for each in self._rig.screens):
            return True
        if not any(thread.is_alive() for thread in self._computing):
            return True
        if self.sound:
            try:
                self.sound.watch_devices()
            except RunError as error:
                self._threads.fail(error)
        return False

    def _raise_failure(self) -> None:
        if self._threads.failure and not self._has_raised:
            self._has_raised = True
            raise self._threads.failure

    def report(self) -> dict[str, Any]:
        """The run's figures so far, as JSON's types."""
        figures: dict[str, Any] = self.sound.report() if self.sound else {}
        if pictures := self.pictures:
            video = pictures.report()
            video["dropped_frames"] += sum(each.dropped for each in self._rig.recorders.values())
            alone = {
                "seconds": round(pictures.seconds, 3),
                "hops": video["frames"],
                "late_hops": video["dropped_frames"],
                "dropouts": 0,
                "hop_ms": video["frame_ms"],
                "latency_ms": {"total": video["latency_ms"]},
            }
            figures = (figures or alone) | {"video": video}
        if self._rig.profile:
            figures |= self._rig.profile.report()
        readers = (each for each in self._readers if isinstance(each, MediaReader))
        return figures | {
            "reconnections": sum(reader.demuxer.reconnections for reader in readers),
            "regions": self.plan.as_json()["regions"],
        }

    def trace(self) -> dict[str, Any]:
        """The run's events so far, as the JSON that Perfetto opens."""
        if not (self._rig.profile and self._rig.profile.trace):
            raise HoplineError("this run keeps no trace.\nStart it with trace=True.")
        return self._rig.profile.trace.as_json()

    def close(self, within: float | None = None) -> None:
        """Drain the graph, let the speaker finish, and keep every recording.

        After `within` seconds, a failure or a Ctrl-C, what has not drained is left out.
        """
        if self._is_closed:
            return
        self._is_closed, threads = True, self._threads
        was_stopped_early = bool(threads.failure) or any(x.is_alive() for x in self._computing)
        threads.stopping.set()
        threads.hurry(math.inf if within is None else within)
        with self._closing:
            try:
                self._stop_readers()
                drain_graph(threads, self._computing, self._rig.feeds)
            finally:
                recorders, network = self._rig.recorders.values(), self._rig.inputs.options.network
                finish_recordings(threads, recorders, network, was_stopped_early)
            if self.sound and not threads.failure:
                self.sound.play_out()
        self._raise_failure()

    def _stop_readers(self) -> None:
        busy = self._rig.inputs.busy
        for source, thread in self._readers.items():
            if isinstance(source, MediaReader):
                source.demuxer.stop.set()
            busy.add(source)
            thread.join(_READER_SECONDS)  # a silent pipe or sender can hold it for long
            if not thread.is_alive():
                busy.remove(source)


def _require_live_targets(
    graph: Graph, sources: Mapping[str, str], sinks: Mapping[str, str]
) -> None:
    if not any(map(targets.is_live, (*sources.values(), *sinks.values()))):
        raise HoplineError(
            "a live run needs a device or a URL at one end.\nFor arrays, use process()."
        )
    if any(targets.is_array(t) or graph.kinds(port) == ("tokens",) for port, t in sources.items()):
        raise HoplineError(
            "a live run reads only sound and pictures.\n"
            "Write to - instead, and play that pipe with the `copy` graph."
        )
