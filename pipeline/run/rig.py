"""Opens and joins the parts of a live run: inputs, outputs, sound and pictures."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from hopline.engine.feed import Feed
from hopline.engine.timed_feed import Profile
from hopline.errors import HoplineError
from hopline.graph.spec import Spec
from hopline.live.realtime import quiet_interpreter
from hopline.media import targets, virtual_camera
from hopline.media.camera import Camera
from hopline.media.reader import MediaReader
from hopline.media.screen import Screen
from hopline.media.timeline import Timed
from hopline.media.window import Window
from hopline.plan.parts import by_kind
from hopline.plan.plan import Plan
from hopline.run.inputs import Inputs
from hopline.run.live_options import LiveOptions
from hopline.run.outputs import Outputs
from hopline.run.pictures import Pictures
from hopline.run.recorder import Recorder
from hopline.run.sound import Sound
from hopline.run.threads import Threads


class Rig:
    """All that a live run works with, open and ready, but with none of its threads started.

    What is pushed on `closing` stays open until the run ends. What is pushed on `undo` is closed
    only if opening fails, since it otherwise passes to the run's threads.
    """

    def __init__(
        self,
        inputs: Inputs,
        sinks: Mapping[str, str],
        options: LiveOptions,
        threads: Threads,
        closing: ExitStack,
        undo: ExitStack,
    ) -> None:
        self.inputs, self._sinks, self._options, self._threads = inputs, sinks, options, threads
        self._closing, self._undo = closing, undo
        self._cameras = [x for x in inputs.sources.values() if isinstance(x, Camera)]
        for camera in self._cameras:
            camera.announce()
        self._loopbacks = self._find_loopbacks()  # before compiling, which may take a while
        self.plan = plan = inputs.plan(options.backend, taps=[tap.node for tap in options.taps])
        self.profile = Profile(options.trace) if options.trace or options.time_nodes else None
        parts = by_kind(plan)
        _require_fitting_devices(plan, sinks)
        closing.enter_context(threads.watching_nodes(plan))
        files = {port: target for port, target in sinks.items() if not targets.device_kind(target)}
        self.outputs = Outputs(
            plan, files, inputs, options.force, options.for_encoders(), undo, options.taps
        )
        self.recorders = {
            target: Recorder(target, writer, threads)
            for target, writer in self.outputs.writers.items()
        }
        self.began = time.perf_counter()
        """When the run's threads started."""
        self.feeds: list[Feed] = []
        self.screens: list[Screen] = []
        """Its windows and virtual cameras."""
        self._picture_sinks: dict[str, Callable[[Timed], None]] = {}
        self.pictures = self._open_pictures(parts["video"]) if "video" in parts else None
        self.sound = self._open_sound(parts["audio"]) if "audio" in parts else None
        if not self.sound:
            # A full garbage collection would drop frames. `Sound` prevents those for its own sake.
            closing.enter_context(quiet_interpreter())

    def _find_loopbacks(self) -> dict[str, virtual_camera.Loopback]:
        read = [camera.name for camera in self._cameras]
        found = {
            port: virtual_camera.find(target, read)
            for port, target in self._sinks.items()
            if targets.is_camera(target)
        }
        if len({device.path.resolve() for device in found.values()}) < len(found):
            raise HoplineError("one camera is given for two outputs.\nNumber each, as camera:10.")
        return found

    def _sources_of(self, part: Plan) -> dict[str, Any]:
        sources = self.inputs.sources
        return {port: sources[port] for port in part.inputs if port in sources}

    def _adopt(self, part: Plan, feed: Feed) -> None:
        self._undo.callback(feed.close)
        self.feeds.append(feed)
        self.outputs.connect_taps(feed, lambda file, item: self.recorders[file](item))
        sinks = [self._sinks[port] for port in part.outputs if port in self._sinks]
        can_wait = all(isinstance(each, MediaReader) for each in self._sources_of(part).values())
        is_patient = can_wait and not any(map(targets.is_live, sinks))
        feed.supervise_slow_nodes(self._threads.fail, wait_when_full=is_patient)

    def _open_pictures(self, part: Plan) -> Pictures:
        (source,) = self._sources_of(part).values()
        sinks = {port: self._sinks[port] for port in part.outputs}
        stopping, threads = self._threads.stopping, self._options.threads
        pictures = Pictures(part, source, sinks.values(), stopping, self.profile, threads)
        self._adopt(part, pictures.feed)
        for port, sink in part.outputs.items():
            if targets.device_kind(sinks[port]):
                screen = self._open_screen(port, sink.outputs["out"])
                self.screens.append(screen)
                self._closing.callback(screen.close)
                self._picture_sinks[port] = functools.partial(self._show, screen)
                pictures.outlets.append(screen)
            else:
                self._picture_sinks[port] = recorder = self.recorders[sinks[port]]
                pictures.outlets.append(recorder)
        return pictures

    def _open_screen(self, port: str, spec: Spec) -> Screen:
        if port in self._loopbacks:
            return virtual_camera.VirtualCamera(self._loopbacks[port], spec)
        return Window(f"Hopline: {self.plan.definition.path.stem}", spec)

    def _open_sound(self, part: Plan) -> Sound:
        writes: dict[str, Callable[[Timed], None]] = {}
        for port in part.outputs:
            if port not in self._sinks:  # events that cross to the pictures
                assert self.pictures
                writes[port] = functools.partial(self.pictures.tell, port)
            elif recorder := self.recorders.get(self._sinks[port]):
                writes[port] = recorder
        least_latency = 0.0
        if self.pictures and self._cameras and self.screens:
            least_latency = self.pictures.latency  # so that the sound keeps time with the screen
        sound = Sound(
            part, self._sources_of(part), self._sinks, writes, self._options, least_latency,
            self._threads.stopping, self._closing, self.profile,
        )  # fmt: skip
        self._adopt(part, sound.session.feed)
        return sound

    def _show(self, screen: Screen, frame: Timed) -> None:
        screen.show(frame, max(frame.seconds - self.playhead(), 0))

    def run_pictures(self) -> None:
        """The work of the pictures' thread. A camera's frames never wait for their time."""
        assert self.pictures
        playhead = (lambda: math.inf) if self._cameras else self.playhead
        self.pictures.run(playhead, self._picture_sinks)

    def playhead(self) -> float:
        """The input's time that is now being played. What comes live, with no speaker, is due."""
        if self.sound and self.sound.session.speaker:
            return self.sound.playhead()
        reader = self.inputs.first_reader
        is_file = reader and not reader.demuxer.is_network
        return time.perf_counter() - self.began if is_file else math.inf

    def camera_time(self) -> float:
        """The input's time of a frame that is filmed now."""
        if self.sound and self.sound.microphone:
            return self.sound.captured()
        return time.perf_counter() - self.began


def _require_fitting_devices(plan: Plan, sinks: Mapping[str, str]) -> None:
    if sum(map(targets.is_speaker, sinks.values())) > 1:
        raise HoplineError("a live run has at most one speaker.\nUse `mix` inside the graph.")
    for port, target in sinks.items():
        kind = plan.outputs[port].outputs["out"].kind
        if targets.device_kind(target) not in (None, kind):
            raise HoplineError(f"{targets.shown(target)} cannot play {kind}.\nWrite it to a file.")
