"""Runs a graph from files and pipes to files and pipes, as fast as it can."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.graph import Graph
from hopline.graph.plan import Plan
from hopline.nodes.media.reader import PIPE, AudioReader
from hopline.nodes.media.writer import ArrayWriter, AudioWriter, Writer
from hopline.program.value import Array
from hopline.runtime.engine import Engine
from hopline.runtime.stream import Stream
from hopline.tools import console

Item = TypeVar("Item")


def refuse_clashes(inputs: Mapping[str, str], outputs: list[str]) -> None:
    if [*inputs.values()].count(PIPE) > 1 or outputs.count(PIPE) > 1:
        raise HoplineError("- is given twice, but there is only one pipe each way.\nUse a file.")
    read, written = ([Path(t) for t in side if t != PIPE] for side in (inputs.values(), outputs))
    for index, path in enumerate(written):
        if path.exists() and any(other.exists() and path.samefile(other) for other in read):
            raise HoplineError(f"{path} is an input too.\nWrite to another name.")
        if path.resolve() in (other.resolve() for other in written[:index]):
            raise HoplineError(f"{path} is given for two outputs.\nGive each its own file.")


def open_writers(
    plan: Plan,
    targets: Mapping[str, str],
    like: AudioReader | None,
    force: bool,
    closing: ExitStack,
) -> dict[str, Writer]:
    writers: dict[str, Writer] = {}
    for name, target in targets.items():
        spec = plan.outputs[name].outputs["out"]
        if spec.kind != "audio" or target.lower().endswith(".npy"):
            writers[name] = ArrayWriter(target, spec, force)
        elif like:
            writers[name] = AudioWriter(
                target, spec, force, like.sample_format, like.layout, like.tags
            )
        else:
            writers[name] = AudioWriter(target, spec, force)
        closing.callback(writers[name].discard)
    return writers


def first_seconds(reader: AudioReader, seconds: float | None) -> Iterator[Array]:
    left = None if seconds is None else round(seconds * reader.spec.rate)
    for block in reader.blocks():
        yield block[:, :left]
        if left is not None and (left := left - block.shape[1]) <= 0:
            return


def _in_step(
    readers: Mapping[str, AudioReader], seconds: float | None
) -> Iterator[tuple[float, str, Array]]:
    """Always from the input that is furthest behind, so that no queue grows.

    An input that has ended goes on as silence until the longest has.
    """
    blocks = {name: first_seconds(reader, seconds) for name, reader in readers.items()}
    counts = dict.fromkeys(readers, 0)
    while blocks:
        name = min(blocks, key=lambda each: counts[each] / readers[each].spec.rate)
        if (block := next(blocks[name], None)) is None:
            del blocks[name]
            continue
        counts[name] += block.shape[1]
        reached = counts[name] / readers[name].spec.rate
        yield float(reached), name, block
        for ended in readers.keys() - blocks.keys():
            spec = readers[ended].spec
            if (missing := int(reached * spec.rate) - counts[ended]) > 0:
                counts[ended] += missing
                yield float(reached), ended, np.zeros((spec.channels, missing), np.float32)


def _read_ahead(items: Iterator[Item], worker: ThreadPoolExecutor) -> Iterator[Item]:
    """Decodes the next block while this one is computed. Not for pipes, which can block forever."""
    coming = worker.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = worker.submit(next, items, None)
        yield item


def run_files(
    graph: Graph,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    backend: str = "auto",
    force: bool = False,
    seconds: float | None = None,
    track: int | None = None,
) -> dict[str, Any]:
    """Returns the run's report. Outputs appear only if it succeeds."""
    with ExitStack() as closing:
        readers = {}
        for name, target in inputs.items():
            readers[name] = AudioReader(target, track)
            closing.callback(readers[name].close)
        first = next(iter(readers.values()))
        plan = graph._plan_for({name: reader.spec for name, reader in readers.items()}, backend)
        plan.check_budget(live=False)
        writers = open_writers(plan, outputs, first, force, closing)
        piped = PIPE in (*inputs.values(), *outputs.values())
        engine = Engine(plan, whole_files=not piped)
        stream = closing.enter_context(Stream(engine, 0))

        def write(ready: Mapping[str, Array]) -> None:
            for name, steps in ready.items():
                writers[name].write(steps)

        began, reached, blocks = time.perf_counter(), 0.0, _in_step(readers, seconds)
        with console.progress_bar() as bar, ThreadPoolExecutor(1, "hopline-codecs") as codecs:
            task = bar.add_task(Path(first.target).name, total=seconds or first.seconds)
            written = codecs.submit(write, {})
            for reached, name, block in blocks if piped else _read_ahead(blocks, codecs):
                ready = stream._push({name: block}, refuse_loud=False)
                written.result()
                written = codecs.submit(write, ready)
                bar.update(task, completed=reached)
            written.result()
            write(stream._flush())
        for writer in writers.values():
            writer.finish()
        taken = time.perf_counter() - began
        return {
            "seconds": reached,
            "speed": reached / taken,
            "hops": max((stage.runner.hops for stage in engine.regions), default=0),
            "bad_samples": stream.bad_samples,
            "regions": plan.as_json()["regions"],
            "latency_ms": plan.latency.as_milliseconds(),
        }
