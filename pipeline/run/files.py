"""Runs a graph from files and pipes to files and pipes, as fast as it can."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.keeping_up import add_threads_to_keep_up, with_enough_threads
from hopline.engine.timed_feed import Profile, TimedFeed
from hopline.engine.worker import Function, Worker, call_each
from hopline.live.realtime import promoted, quiet_interpreter
from hopline.media.bitstream import BitstreamReader, BitstreamWriter
from hopline.media.formats import Encoding
from hopline.media.targets import PIPE
from hopline.media.timeline import Timed
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run.file_items import Progress, read_ahead, read_in_step, steps_of
from hopline.run.inputs import InputOptions, Inputs
from hopline.run.normalising import Normalising
from hopline.run.outputs import Outputs
from hopline.run.pacing import Pacer
from hopline.run.stamps import Stamps, keeps_frame_times
from hopline.run.taps import TapTarget
from hopline.run.unheard import UnheardSound
from hopline.run.write_behind import WriteBehind


def run_files(
    graph: Graph,
    sources: Mapping[str, str],
    targets: Mapping[str, str],
    backend: str = "auto",
    force: bool = False,
    seconds: float | None = None,
    track: int | None = None,
    encoding: Encoding | None = None,
    start: float = 0,
    on_progress: Progress = lambda *_: None,
    taps: Sequence[TapTarget] = (),
    profile: Profile | None = None,
    realtime: bool = False,
    threads: int | None = None,
) -> dict[str, Any]:
    """Returns the run's report. Outputs appear only if it succeeds.

    With a `profile`, the nodes are timed. With `realtime`, the run is paced as if it were live,
    and its report says how many hops were late.
    """
    encoding = encoding or Encoding()
    how = InputOptions(track, start, duration=seconds, allowed_losses=encoding.allowed_losses)
    reads_plain_files = all(x != PIPE and Path(x).is_file() for x in sources.values())
    is_piped = PIPE in (*sources.values(), *targets.values())
    # What cannot be read twice cannot be measured first, so there the loudness nodes follow.
    normalising = Normalising(graph) if reads_plain_files and not realtime else None
    tapped = [tap.node for tap in taps]
    with ExitStack() as closing:
        inputs = Inputs(graph, sources, targets, how, closing)
        plan = inputs.plan(backend, normalising.nodes() if normalising else {}, tapped)
        plan.check_budget(live=False)
        with ExitStack() as undo:
            outputs = Outputs(plan, targets, inputs, force, encoding, undo, taps)
            writing = WriteBehind(outputs.writers)
            closing.callback(writing.close)
            undo.pop_all()
        if normalising and normalising.nodes():
            normalising.measure(sources, how, outputs, backend, threads, on_progress)
            plan = inputs.plan(backend, normalising.nodes(), tapped)
        measuring_seconds = normalising.seconds_taken if normalising else 0
        feed: Feed
        if realtime:
            feed = _feed_as_if_live(plan, profile or Profile(), threads, closing)
            pacer = Pacer(feed)
        else:
            engine, pacer = Engine(plan, whole_files=not is_piped, threads=threads), None
            if is_piped:
                add_threads_to_keep_up(engine)
            feed = closing.enter_context(profile.feed(engine) if profile else Feed(engine))
        outputs.connect_taps(feed, writing.write)
        run = _FileRun(inputs, feed, outputs, writing)
        began, items = time.perf_counter(), read_in_step(inputs, not run.keeps_frame_times)
        if reads_plain_files and not is_piped:
            decoder = Worker[Function, Any]("decode", call_each)
            closing.callback(decoder.close)
            items = read_ahead(items, decoder)
        if pacer:
            items = pacer.paced(items)
        name = Path(inputs.first.name).name
        for port, item in items:
            run.push(port, item)
            if port is not None:
                on_progress(name, float(item.seconds), inputs.seconds)
        run.finish()
        on_progress(name, 1, 1)
        figures = run.report(measuring_seconds + time.perf_counter() - began)
        return figures | (profile.report() if profile else {}) | (pacer.report() if pacer else {})


def _feed_as_if_live(
    plan: Plan, profile: Profile, threads: int | None, closing: ExitStack
) -> TimedFeed:
    """Warmed up, and on a thread with a live run's priority. Slow nodes drop nothing."""
    engine = Engine(plan, live=True, threads=threads)
    if any(executor.useful_threads > 1 for executor in engine.executors):
        with_enough_threads(engine, cost.measure)
    else:
        cost.measure(engine, hops=1)
    feed = closing.enter_context(profile.feed(engine))
    feed.supervise_slow_nodes(wait_when_full=True)
    closing.enter_context(quiet_interpreter())
    closing.enter_context(promoted())
    return feed


class _FileRun:
    """Takes each item through the graph, or round it, and on to its writers."""

    def __init__(self, inputs: Inputs, feed: Feed, outputs: Outputs, writing: WriteBehind) -> None:
        self._inputs, self._feed, self._outputs, self._writing = inputs, feed, outputs, writing
        self._plan, self._unheard = feed.engine.plan, UnheardSound(feed)
        self.keeps_frame_times = keeps_frame_times(self._plan)
        self._stamps: dict[str, Stamps] = {}
        like = inputs.first_reader
        for port, spec in feed.engine.output_specs.items():
            # Where pictures are written, each track starts when it did in the input.
            decoder = like and (like.pictures if spec.kind == "video" else like.sound)
            start = max(decoder.start, Fraction(0)) if decoder else Fraction(0)
            self._stamps[port] = Stamps(spec, start)

    def push(self, port: str | None, item: Timed) -> None:
        if port is None:
            for target in self._outputs.passing[item.kind]:
                self._writing.write(target, item)
            return
        if item.kind == "video" and self.keeps_frame_times:
            for stamps in self._stamps.values():
                if stamps.spec.kind == "video":
                    stamps.frame_times.append(item.seconds)
        for mattes in self._outputs.mattes.values():
            mattes.push(port, item.matte)
        self._unheard.note(item)
        self._deliver(self._feed.push({port: steps_of(item)}, refuse_loud=False))

    def _deliver(self, ready: Mapping[str, Array]) -> None:
        first, mattes = self._inputs.first, self._outputs.mattes
        for port, steps in ready.items():
            if isinstance(first, BitstreamReader) and first.length:
                steps = self._stamps[port].up_to(first.length, steps)  # its last frame is partial
            for item in self._stamps[port](steps):
                if port in mattes:
                    item = item._replace(matte=mattes[port].pop())
                self._writing.write(self._outputs.targets[port], item)

    def _length(self) -> Fraction:
        """Of the longest input so far, in seconds."""
        received = self._feed.received.items()
        return max(count / self._plan.inputs[port].rate for port, count in received)

    def finish(self) -> None:
        self._deliver(self._feed.flush())
        self._unheard.warn(self._inputs.first.name)
        for writer in self._outputs.writers.values():
            if isinstance(writer, BitstreamWriter):
                writer.length = self._length()
        self._writing.finish()

    def report(self, seconds_taken: float) -> dict[str, Any]:
        plan, feed, length = self._plan, self._feed, float(self._length())
        sources = dict.fromkeys(self._inputs.sources.values())
        figures: dict[str, Any] = {
            "seconds": length,
            "speed": length / seconds_taken,
            "hops": max((stage.hops for stage in feed.engine.regions), default=0),
            "threads": feed.engine.threads,
            "damaged": [source.name for source in sources if not source.is_whole],
            "bad_samples": feed.bad_samples,
            "regions": plan.as_json()["regions"],
            "latency_ms": plan.latency.as_milliseconds(),
        }
        frames = [n for port, n in feed.received.items() if plan.inputs[port].kind == "video"]
        if frames:
            figures["video"] = {
                "frames": max(frames),
                "fps": max(frames) / seconds_taken,
                "in_planes": any(spec.in_planes for spec in plan.inputs.values()),
            }
        return figures
