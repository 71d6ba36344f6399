"""Runs a graph that takes text: from a file or a pipe, to files, a pipe or a speaker."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from hopline.api.graph import Graph
from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.engine.timed_feed import Profile
from hopline.errors import HoplineError
from hopline.graph.spec import Spec
from hopline.live.speaker import Speaker
from hopline.media import targets
from hopline.media.text_reader import read_text
from hopline.program.value import Array
from hopline.run.file_items import Progress
from hopline.run.inputs import Inputs
from hopline.run.live_options import LiveOptions
from hopline.run.outputs import Outputs
from hopline.run.sound_devices import SoundDevices
from hopline.run.stamps import Stamps
from hopline.run.write_behind import WriteBehind
from hopline.text import END_OF_TEXT, text_steps

_HEAD_START_SECONDS = 0.1  # before a speaker's first sound, in which the next piece is made
_MOST_AHEAD_SECONDS = 1.0  # of a speaker. The start of the next phrase is computed meanwhile
_FADE_SECONDS, _POLL_SECONDS = 0.01, 0.02


def run_text(
    graph: Graph,
    source: str,
    sinks: Mapping[str, str],
    options: LiveOptions,
    profile: Profile | None = None,
    on_progress: Progress = lambda *_: None,
) -> dict[str, Any]:
    """Returns the run's report. `options.rate` is that of the sound, wherever it goes."""
    played = {port: target for port, target in sinks.items() if targets.is_speaker(target)}
    written = _written({port: x for port, x in sinks.items() if port not in played})
    parts, taps = read_text(source), options.taps
    plan = graph.plan_at(options.rate, 1, options.backend, taps=[tap.node for tap in taps])
    plan.check_budget(live=False)
    name = "standard input" if source == targets.PIPE else source
    with ExitStack() as closing:
        no_inputs = Inputs(graph, {}, sinks, options.for_inputs(), closing)
        with ExitStack() as undo:
            encoding = options.for_encoders()
            outputs = Outputs(plan, written, no_inputs, options.force, encoding, undo, taps)
            writing = WriteBehind(outputs.writers)
            closing.callback(writing.close)
            undo.pop_all()
        engine = Engine(plan, whole_files=not played, threads=options.threads)
        feed = closing.enter_context(profile.feed(engine) if profile else Feed(engine))
        outputs.connect_taps(feed, writing.write)
        players = {x: _Player(played[x], engine.output_specs[x], options, closing) for x in played}
        stamps = {port: Stamps(spec) for port, spec in engine.output_specs.items()}
        began, seconds = time.perf_counter(), 0.0
        for ready in _outputs(feed, _with_ends_at_pauses(parts) if played else parts):
            for port, steps in ready.items():
                for item in stamps[port](steps):
                    if port in written:
                        writing.write(written[port], item)
            for port, player in players.items():
                player.play(ready[port])
            seconds = float(max(each.next for each in stamps.values()))
            on_progress(name, seconds, None)
        if not seconds:
            raise HoplineError(f"{name} has nothing to say.\nGive it some words.")
        for player in players.values():
            player.finish()
        writing.finish()
        return {
            "seconds": seconds,
            "speed": seconds / (time.perf_counter() - began),
            "characters": sum(feed.received.values()),
            "bad_samples": feed.bad_samples,
        } | (profile.report() if profile else {})


def _written(sinks: Mapping[str, str]) -> dict[str, str]:
    for target in sinks.values():
        if targets.is_live(target):
            raise HoplineError(
                f"speech from text cannot go to {targets.shown(target)}.\n"
                "Write a file, or play it on a speaker."
            )
    # The terminal's events would land in the middle of what goes to the pipe.
    is_piped = targets.PIPE in sinks.values()
    return {port: x for port, x in sinks.items() if not (is_piped and x == targets.TERMINAL)}


def _with_ends_at_pauses(parts: Iterator[str]) -> Iterator[str]:
    """Someone who listens should hear a line that has ended, though no more has come yet."""
    before = ""
    for part in parts:
        yield END_OF_TEXT if not part and before.endswith("\n") else part
        before = part


def _outputs(feed: Feed, parts: Iterator[str]) -> Iterator[dict[str, Array]]:
    """Each part is spoken before the next is read, so a text of any length takes little memory."""
    (port,) = feed.engine.plan.inputs
    for part in parts:
        yield feed.push({port: text_steps(part)})
        while feed.has_more:
            yield feed.push({})
    feed.end_phrase()
    while feed.has_more:
        yield feed.push({})
    yield feed.flush()


class _Player:
    """A speaker that takes sound as it is made. The maker waits once it is well ahead."""

    def __init__(self, target: str, spec: Spec, options: LiveOptions, closing: ExitStack) -> None:
        if spec.kind != "audio":
            raise HoplineError(f"{target} cannot play {spec.kind}.\nName a file.")
        self._devices, self._channels = SoundDevices((), options, threading.Event()), spec.channels
        self._device = self._devices.add_speaker(target, spec, closing)
        self._devices.start(closing)
        self._speaker = Speaker(self._device.ring, None, spec, _HEAD_START_SECONDS, options.slack)
        self._piece = int(spec.rate)  # its ring holds a few seconds
        self._began = time.monotonic()
        closing.callback(self._fade_out)

    def play(self, sound: Array) -> None:
        self._devices.watch(time.monotonic() - self._began)
        for start in range(0, sound.shape[-1], self._piece):
            self._speaker.play(sound[:, start : start + self._piece])
            self._wait_until(_MOST_AHEAD_SECONDS)

    def finish(self) -> None:
        self._speaker.drain(self._channels)
        self._wait_until(-self._device.latency)

    def _wait_until(self, seconds_ahead: float) -> None:
        while self._speaker.seconds_ahead > seconds_ahead:
            self._devices.watch(time.monotonic() - self._began)
            time.sleep(_POLL_SECONDS)

    def _fade_out(self) -> None:
        """For a run that is stopped in the middle of a word."""
        if self._speaker.seconds_ahead > 0:
            ring = self._device.ring
            ring.move_to(ring.position + ring.block + round(_FADE_SECONDS * ring.rate))
            time.sleep(self._device.latency + 2 * _FADE_SECONDS)
