"""Runs a graph from files and pipes to files and pipes, as fast as it can."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.media.bitstream import BitstreamReader, BitstreamWriter
from hopline.media.formats import Encoding
from hopline.media.reader import MediaReader
from hopline.media.targets import PIPE
from hopline.media.timeline import SteadyRate, Timed
from hopline.plan.plan import Plan
from hopline.program.value import Array
from hopline.run.inputs import Capturing, Inputs
from hopline.run.outputs import Outputs, Stamps, keeps_frame_times
from hopline.run.unheard import UnheardSound
from hopline.tools import console

Item = TypeVar("Item")
Routed = tuple[str | None, Timed]  # with the port that takes it, if the graph does
_AHEAD = 6  # items that decoding may lead by, and encoding lag by
_INTERLEAVING_SECONDS = 3


def _read(inputs: Inputs, source: Any, steady: bool, seconds: float | None) -> Iterator[Routed]:
    ports = {inputs.specs[p].kind: p for p, each in inputs.sources.items() if each is source}
    video = ports.get("video")
    spaced = SteadyRate(inputs.specs[video].rate) if video and steady else None
    # As a float, 0.4 s would lie just after the frame at 0.4 s, and take it in.
    last = math.inf if seconds is None else Fraction(seconds).limit_denominator(10**6)
    unfinished = set(ports)
    has_others = isinstance(source, MediaReader) and bool(source.carried or source.aside)
    is_alone = len(ports) == 1 and not has_others
    for read in source.items():
        for item in spaced(read) if spaced and read.kind == "video" else [read]:
            if item.kind in ports and item.kind != "video" and seconds is not None:
                rate = inputs.specs[ports[item.kind]].rate
                room = max(round((seconds - item.seconds) * rate), 0)
                unfinished -= {item.kind} if room <= item.data.shape[-1] else set()
                item = item._replace(data=item.data[..., :room])
            if item.seconds < last:
                yield ports.get(item.kind), item
            else:
                unfinished.discard(item.kind)
        if not unfinished and (is_alone or read.seconds > last + _INTERLEAVING_SECONDS):
            if isinstance(source, MediaReader):
                source.report_damage(until=float(last))
            return


def _in_step(inputs: Inputs, steady: bool, seconds: float | None) -> Iterator[Routed]:
    """Always from the source that is furthest behind, so that no queue grows.

    One that has ended goes on as silence, or as its last frame, until the longest has.
    """
    reading = {each: _read(inputs, each, steady, seconds) for each in inputs.sources.values()}
    reached = dict.fromkeys(reading, Fraction(0))
    counts, newest = dict.fromkeys(inputs.sources, 0), dict[str, Timed]()
    while reading:
        source = min(reading, key=reached.__getitem__)
        if (routed := next(reading[source], None)) is None:
            del reading[source]
            continue
        yield routed
        port, item = routed
        if port is None or len(reached) == 1:
            continue
        counts[port] += 1 if item.kind == "video" else item.data.shape[-1]
        newest[port], reached[source] = item, counts[port] / inputs.specs[port].rate
        for ended, spec in inputs.specs.items():
            missing = int(reached[source] * spec.rate) - counts[ended]
            if inputs.sources[ended] not in reading and missing > 0:
                counts[ended] += missing
                if spec.kind == "video":
                    yield from [(ended, newest[ended])] * missing
                else:
                    silence = np.zeros((*spec.shape, missing), np.float32)
                    yield ended, Timed(spec.kind, silence, reached[source])


@contextmanager
def _thread(name: str) -> Iterator[ThreadPoolExecutor]:
    worker = ThreadPoolExecutor(1, f"hopline-{name}")
    try:
        yield worker
    finally:
        worker.shutdown(cancel_futures=True)


def _read_ahead(items: Iterator[Item], worker: ThreadPoolExecutor) -> Iterator[Item]:
    """Not for pipes, which can block for ever."""
    coming = deque(worker.submit(next, items, None) for _ in range(_AHEAD))
    while (item := coming.popleft().result()) is not None:
        coming.append(worker.submit(next, items, None))
        yield item


class _WriteBehind:
    def __init__(self, worker: ThreadPoolExecutor) -> None:
        self._worker, self._pending = worker, deque[Future[None]]()

    def __call__(self, write: Callable[[Timed], None], item: Timed) -> None:
        self._pending.append(self._worker.submit(write, item))
        self.wait(_AHEAD)

    def wait(self, most_pending: int = 0) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()


def _stamps(plan: Plan, inputs: Inputs) -> dict[str, Stamps]:
    """Where pictures are written, each track starts when it did in the input."""
    like, found = inputs.first_reader, {}
    for port, sink in plan.outputs.items():
        spec = sink.outputs["out"]
        decoder = like and (like.pictures if spec.kind == "video" else like.sound)
        found[port] = Stamps(spec, max(decoder.start, Fraction(0)) if decoder else Fraction(0))
    return found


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
    show_progress: bool = True,
) -> dict[str, Any]:
    """Returns the run's report. Outputs appear only if it succeeds."""
    with ExitStack() as closing:
        encoding = encoding or Encoding()
        how = Capturing(track, start, duration=seconds, allowed_losses=encoding.allowed_losses)
        inputs = Inputs(graph, sources, targets, how, closing)
        plan = inputs.plan(backend)
        plan.check_budget(live=False)
        outputs = Outputs(plan, targets, inputs, force, encoding, how, closing)
        piped = PIPE in (*sources.values(), *targets.values())
        may_block = piped or not all(Path(source).is_file() for source in sources.values())
        engine = Engine(plan, whole_files=not piped)
        feed = closing.enter_context(Feed(engine))
        unheard = UnheardSound(feed)
        stamps, keeps_times = _stamps(plan, inputs), keeps_frame_times(plan)
        framed = [stamps[port] for port, x in engine.output_specs.items() if x.kind == "video"]
        first = next(iter(inputs.sources.values()))
        began, items = time.perf_counter(), _in_step(inputs, not keeps_times, seconds)
        with (
            console.progress_bar(show_progress) as bar,
            _thread("decode") as decoder,
            _thread("encode") as encoder,
        ):
            task = bar.add_task(Path(first.name).name, total=seconds or first.seconds)
            write = _WriteBehind(encoder)

            def deliver(ready: Mapping[str, Array]) -> None:
                for port, steps in ready.items():
                    if isinstance(first, BitstreamReader) and first.length:
                        steps = stamps[port].up_to(first.length, steps)  # its last frame is partial
                    for item in stamps[port](steps):
                        if port in outputs.mattes:
                            item = item._replace(matte=outputs.mattes[port].pop())
                        write(outputs.writers[targets[port]].write, item)

            for port, item in items if may_block else _read_ahead(items, decoder):
                if port is None:
                    for target in outputs.passing[item.kind]:
                        write(outputs.writers[target].write, item)
                    continue
                for each in framed if item.kind == "video" and keeps_times else ():
                    each.frame_times.append(item.seconds)
                for mattes in outputs.mattes.values():
                    mattes.push(port, item.matte)
                steps = item.data[..., None] if item.kind == "video" else item.data
                unheard.note(item)
                deliver(feed.push({port: steps}, refuse_loud=False))
                bar.update(task, completed=float(item.seconds))
            deliver(feed.flush())
            write.wait()
            bar.update(task, total=1, completed=1)
        unheard.warn(first.name)
        received = feed.received
        whole = max(count / plan.inputs[port].rate for port, count in received.items())
        for writer in outputs.writers.values():
            if isinstance(writer, BitstreamWriter):
                writer.length = whole
            writer.finish()
        taken, length = time.perf_counter() - began, float(whole)
        frames = [count for port, count in received.items() if plan.inputs[port].kind == "video"]
        return {
            "seconds": length,
            "speed": length / taken,
            "hops": max((stage.runner.hops for stage in engine.regions), default=0),
            "damaged": [x.name for x in dict.fromkeys(inputs.sources.values()) if not x.is_whole],
            "bad_samples": feed.bad_samples,
            "regions": plan.as_json()["regions"],
            "latency_ms": plan.latency.as_milliseconds(),
        } | ({"video": {"frames": max(frames), "fps": max(frames) / taken}} if frames else {})
