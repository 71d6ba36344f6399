"""Runs a graph with a device or the network at one end, or both."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.engine.controls import Controls
from hopline.engine.feed import Feed
from hopline.errors import HoplineError, RunError
from hopline.media import devices, targets
from hopline.media.camera import Camera
from hopline.media.formats import Encoding
from hopline.media.network import Network
from hopline.media.reader import MediaReader
from hopline.media.timeline import Timed
from hopline.media.window import Window
from hopline.plan.parts import by_kind
from hopline.plan.plan import Plan
from hopline.run.binding import bind
from hopline.run.clashes import refuse_clashes
from hopline.run.ending import drain_graph, finish_recordings
from hopline.run.feeds import Distributor
from hopline.run.inputs import Capturing, Inputs
from hopline.run.outputs import Outputs
from hopline.run.pictures import Pictures
from hopline.run.recorder import Recorder
from hopline.run.sound import Sound, SoundOptions
from hopline.run.threads import Threads
from hopline.runtime.closing import Closing

_WATCH_SECONDS, _FEED_SECONDS = 0.05, 0.15
_LOST_STREAM_SECONDS = 10  # to record what had arrived before a stream broke off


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
            targets.is_array(t) or graph.kinds(port) == ("tokens",) for port, t in sources.items()
        ):
            raise HoplineError(
                "a live run reads only sound and pictures.\n"
                "Write to - instead, and pipe that into:  hopline run copy -i - -o speaker"
            )
        refuse_clashes(graph, sources, sinks.values())
        self._network, losses = Network(timeout, reconnect, ca_file), tuple(allow_loss)
        how = Capturing(track, start, rate, channel, size, self._network, duration, losses)
        encoding = Encoding(
            (codec,) if isinstance(codec, str) else (*codec,),
            quality,
            bit_rate,
            allowed_losses=losses,
        )
        self.sinks, self._duration = sinks, math.inf if duration is None else duration
        self._threads, self._began = Threads(), time.perf_counter()
        self._windows: list[Window] = []
        self._feeds: dict[Any, threading.Thread] = {}
        self._computing: list[threading.Thread] = []
        self._is_closed = self._has_raised = False
        inputs, closing = _open_inputs(graph, sources, sinks, how)
        self._inputs = inputs
        # What is in `undo` passes to the run's threads once they start, and they close it.
        with closing, ExitStack() as undo:
            self.plan = plan = inputs.plan(backend)
            parts = by_kind(plan)
            files = {port: t for port, t in sinks.items() if not targets.device_kind(t)}
            _require_fitting_devices(plan, sinks)
            closing.enter_context(self._threads.watching_nodes(plan))
            self._outputs = outputs = Outputs(plan, files, inputs, force, encoding, how, undo)
            self._recorders = {t: Recorder(t, w, self._threads) for t, w in outputs.writers.items()}
            self.pictures: Pictures | None = None
            self.sound: Sound | None = None
            self._graph_feeds: list[Feed] = []
            self._sound_waits = 0.0
            if part := parts.get("video"):
                self._open_pictures(part, closing, undo)
            if part := parts.get("audio"):
                options = SoundOptions(
                    rate, block, slack, reconnect, duration, trace, self._sound_waits
                )
                self._open_sound(part, options, closing, undo)
            ramps = {n: ramp for feed in self._graph_feeds for n, ramp in feed.ramps.items()}
            self.controls = Controls(plan, ramps)
            if self._threads.failure:
                raise self._threads.failure
            outputs.keep_recordings()
            undo.pop_all()
            self._closing = closing.pop_all()
        self._start_threads()

    def _source_of(self, part: Plan) -> Any:
        return next(x for port, x in self._inputs.sources.items() if port in part.inputs)

    def _adopt(self, part: Plan, feed: Feed, undo: ExitStack) -> None:
        undo.callback(feed.close)
        self._graph_feeds.append(feed)
        sinks = [self.sinks[port] for port in part.outputs if port in self.sinks]
        can_wait = isinstance(self._source_of(part), MediaReader)
        is_patient = can_wait and not any(map(targets.is_live, sinks))
        feed.supervise_slow_nodes(self._threads.fail, wait_when_full=is_patient)

    def _open_pictures(self, part: Plan, closing: ExitStack, undo: ExitStack) -> None:
        source, sinks = self._source_of(part), {port: self.sinks[port] for port in part.outputs}
        self.pictures = pictures = Pictures(part, source, sinks.values(), self._threads.stopping)
        self._adopt(part, pictures.feed, undo)
        self._is_camera = isinstance(source, Camera)
        self._picture_sinks: dict[str, Callable[[Timed], None]] = {}
        for port, sink in part.outputs.items():
            if targets.is_window(sinks[port]):
                window = Window(f"Hopline: {part.definition.path.stem}", sink.outputs["out"])
                self._windows.append(window)
                closing.callback(window.close)
                self._picture_sinks[port] = self._showing(window)
            else:
                self._picture_sinks[port] = self._recorders[sinks[port]]
        if self._is_camera and self._windows:
            self._sound_waits = pictures.latency

    def _open_sound(
        self, part: Plan, options: SoundOptions, closing: ExitStack, undo: ExitStack
    ) -> None:
        writes: dict[str, Callable[[Timed], None]] = {}
        for port in part.outputs:
            if port not in self.sinks:  # events that cross to the pictures
                assert self.pictures
                writes[port] = functools.partial(self.pictures.tell, port)
            elif recorder := self._recorders.get(self.sinks[port]):
                writes[port] = recorder
        source, stopping = self._source_of(part), self._threads.stopping
        self.sound = Sound(part, source, self.sinks, writes, options, stopping, closing)
        self._adopt(part, self.sound.session.feed, undo)

    def _showing(self, window: Window) -> Callable[[Timed], None]:
        return lambda frame: window.show(frame.data, max(frame.seconds - self._playhead(), 0))

    def _playhead(self) -> float:
        """The input's time that is now being played. What comes live, with no speaker, is due."""
        if self.sound and self.sound.session.speaker:
            return self.sound.playhead()
        reader = self._inputs.first_reader
        is_file = reader and not reader.demuxer.is_network
        return time.perf_counter() - self._began if is_file else math.inf

    def _camera_time(self) -> float:
        if self.sound and self.sound.has_microphone:
            return self.sound.captured()
        return time.perf_counter() - self._began

    def _start_threads(self) -> None:
        self._began, start = time.perf_counter(), self._threads.start
        for target, recorder in self._recorders.items():
            recorder.start(self._subject_of(target))
        if sound := self.sound:
            close = sound.session.feed.close
            self._computing.append(start("real-time", "the sound", sound.run, close))
        if pictures := self.pictures:
            playhead = (lambda: math.inf) if self._is_camera else self._playhead
            run = functools.partial(pictures.run, playhead, self._picture_sinks)
            self._computing.append(start("pictures", "the pictures", run, pictures.feed.close))
        for source in dict.fromkeys(self._inputs.sources.values()):
            if isinstance(source, Camera | MediaReader):
                feed = functools.partial(self._feed, source)
                self._feeds[source] = start("reader", f"reading {source.name}", feed)

    def _subject_of(self, target: str) -> str:
        """A node may work out its events on another thread, and then fails where they are read."""
        sink = next(self.plan.outputs[port] for port, t in self.sinks.items() if t == target)
        if sink.outputs["out"].kind == "events":
            return f"node '{sink.sources['in'].node}'"
        return f"writing {targets.shown(target)}"

    def _feed(self, source: Camera | MediaReader) -> None:
        inputs = self._inputs
        kinds = {spec.kind for port, spec in inputs.specs.items() if inputs.sources[port] is source}
        feed = Distributor(
            self.sound if "audio" in kinds else None,
            self.pictures if "video" in kinds else None,
            self._threads.stopping,
            self._duration,
        )
        if isinstance(source, Camera):
            feed.film(source, self._camera_time, self._network.reconnect)
            return
        passing = {
            kind: [self._recorders[target] for target in takers]
            for kind, takers in self._outputs.passing.items()
        }
        try:
            feed.read(source, self._playhead, passing, [*self._recorders.values()])
        except RunError as error:
            self._threads.fail(error, _LOST_STREAM_SECONDS)

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter to `value`, ramped. Any thread may call this."""
        self.controls.set(name, value)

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
        if self._threads.stopping.is_set() or any(each.was_closed for each in self._windows):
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
                self._stop_feeds()
                drain_graph(threads, self._computing, self._graph_feeds)
            finally:
                recorders = self._recorders.values()
                finish_recordings(threads, recorders, self._network, was_stopped_early)
            if self.sound and not threads.failure:
                self.sound.play_out()
        self._raise_failure()

    def _stop_feeds(self) -> None:
        for source, thread in self._feeds.items():
            if isinstance(source, MediaReader):
                source.demuxer.stop.set()
            self._inputs.busy.add(source)
            thread.join(_FEED_SECONDS)  # a silent pipe or sender can hold it for long
            if not thread.is_alive():
                self._inputs.busy.remove(source)


def _open_inputs(
    graph: Graph, sources: Mapping[str, str], sinks: Mapping[str, str], how: Capturing
) -> tuple[Inputs, ExitStack]:
    """Also returns what closes them."""
    with ExitStack() as closing:
        return Inputs(graph, sources, sinks, how, closing), closing.pop_all()


def _require_fitting_devices(plan: Plan, sinks: Mapping[str, str]) -> None:
    if sum(map(targets.is_speaker, sinks.values())) > 1:
        raise HoplineError("a live run has at most one speaker.\nUse `mix` inside the graph.")
    for port, target in sinks.items():
        kind = plan.outputs[port].outputs["out"].kind
        if targets.device_kind(target) not in (None, kind):
            raise HoplineError(f"{targets.shown(target)} cannot play {kind}.\nWrite it to a file.")
