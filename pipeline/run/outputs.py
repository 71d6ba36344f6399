"""Opens the files and streams that a run writes."""

from __future__ import annotations

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

from hopline.engine.feed import Feed
from hopline.errors import HoplineError
from hopline.graph.roles import RemovesPictureNoise
from hopline.graph.spec import Spec
from hopline.media import targets
from hopline.media.arrays import ArrayWriter
from hopline.media.bitstream import BitstreamWriter
from hopline.media.codec_trial import CodecTrial
from hopline.media.formats import Destination, Encoding
from hopline.media.network import Unreachable
from hopline.media.reader import MediaReader
from hopline.media.timeline import Timed
from hopline.media.tracks import other_tracks
from hopline.media.transcripts import TranscriptWriter
from hopline.media.writer import MediaWriter, Writer, destination
from hopline.plan.plan import Plan
from hopline.run import transparency
from hopline.run.inputs import Inputs
from hopline.run.taps import Forwarder, TapTarget, open_tap_file

log = logging.getLogger("hopline")
_RETRY_SECONDS = 0.5


class _Reconnecting:
    """A network output that may come and go. While it is away, what was meant for it is lost."""

    file = None

    def __init__(self, name: str, connect: Callable[[], Writer]) -> None:
        self._name, self._connect, self._tried_at = name, connect, -_RETRY_SECONDS
        self._writer: Writer | None = None

    def write(self, item: Timed) -> None:
        try:
            if not self._writer and time.monotonic() > self._tried_at + _RETRY_SECONDS:
                self._writer = self._connect()
                log.info("Sending to %s.", self._name)
            if self._writer:
                self._writer.write(item)
        except HoplineError as error:
            if not isinstance(error, Unreachable) and not self._writer:
                raise  # no wait would mend this
            if self._writer:
                log.info("%s is gone. Waiting for it.", self._name)
            elif self._tried_at < 0:
                log.info("%s Waiting for it.", str(error).splitlines()[0])
            self.discard()
            self._tried_at = time.monotonic()

    def finish(self) -> None:
        if self._writer:
            self._writer.finish()

    def discard(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.discard()


def _specs_by_target(plan: Plan, bound: Mapping[str, str]) -> dict[str, dict[str, Spec]]:
    """What each target gets, by kind. Only a film, or the terminal, can take two outputs."""
    by_target: dict[str, dict[str, Spec]] = {}
    for port, target in bound.items():
        spec, specs = plan.outputs[port].outputs["out"], by_target.setdefault(target, {})
        is_film = sorted([*specs, spec.kind]) == ["audio", "video"] and not targets.is_array(target)
        is_printed = target == targets.TERMINAL and spec.kind == "events"
        if specs and not (is_film or is_printed):
            raise HoplineError(
                f"{targets.shown(target)} is given for two outputs.\nGive each its own file."
            )
        specs[spec.kind] = spec
    return by_target


class Outputs:
    """The open writer of each output port that goes to a file, a pipe or a URL, and of each tap.

    A sound port and a picture port that name one target share its writer.
    """

    def __init__(
        self,
        plan: Plan,
        bound: Mapping[str, str],
        inputs: Inputs,
        force: bool,
        encoding: Encoding,
        closing: ExitStack,
        taps: Sequence[TapTarget] = (),
    ) -> None:
        self._inputs, self._force, self._encoding = inputs, force, encoding
        self._plan, self._is_live, self._network = plan, inputs.is_live, inputs.options.network
        self.targets = bound
        self.mattes: dict[str, transparency.Mattes] = {}
        """For each port whose frames keep their transparency."""
        self.writers: dict[str, Writer] = {}
        self.passing: dict[str, list[str]] = {}
        """For each kind of item that goes round the graph, the targets that take it."""
        for target, specs in _specs_by_target(plan, bound).items():
            self.writers[target] = self._open(target, specs)
            closing.callback(self.writers[target].discard)
        self._taps = taps
        for tap in taps:
            spec = plan.spec(plan.taps[tap.node])
            self.writers[tap.file] = open_tap_file(
                tap, spec, force, self._is_live, inputs.array_colour
            )
            closing.callback(self.writers[tap.file].discard)

    def connect_taps(self, feed: Feed, write: Callable[[str, Timed], None]) -> None:
        """Those on this feed's edges. `write` takes each item with the file that it is for."""
        for node, file in self._taps:
            if node in feed.engine.plan.taps:
                feed.engine.listen(feed.slot, Forwarder(node, functools.partial(write, file)))

    def keep_recordings(self) -> None:
        """From now on, no failure removes them."""
        for file in filter(None, (writer.file for writer in self.writers.values())):
            file.is_kept = True

    def codec_trial_for(self, node: str) -> CodecTrial | None:
        """If just one output takes this node's sound, and its codec is lossy."""
        sinks = self._plan.outputs.items()
        ports = [port for port, sink in sinks if sink.sources["in"].node == node]
        writer = self.writers[self.targets[ports[0]]] if len(ports) == 1 else None
        return writer.codec_trial if isinstance(writer, MediaWriter) else None

    def _open(self, target: str, specs: dict[str, Spec]) -> Writer:
        for kind, spec in specs.items():
            if kind == "events":
                return TranscriptWriter(target, self._force, self._is_live)
            if kind == "tokens" and not targets.is_array(target):
                return BitstreamWriter(target, spec, self._force, self._is_live)
            if kind not in ("audio", "video") or targets.is_array(target):
                return ArrayWriter(target, spec, self._force, self._is_live)
        return self._open_media(target, specs)

    def _open_media(self, target: str, specs: dict[str, Spec]) -> Writer:
        like, nodes = self._inputs.first_reader, self._plan.nodes.values()
        to = destination(target, specs, self._encoding, like, self._is_live)
        to = dataclasses.replace(to, hides_room=any(each.hides_room for each in nodes))
        ports = [port for port, each in self.targets.items() if each == target]
        unchanged = [self._kind_of(port) for port in ports if self._is_unchanged(port)]
        for port in ports:
            if self._kind_of(port) == "video":
                self._keep_transparency(port, to)
                path = transparency.picture_path(self._plan, port)
                is_denoised = any(isinstance(each.node, RemovesPictureNoise) for each in path)
                to = dataclasses.replace(to, is_denoised=is_denoised)
        copied, recoded = self._route_other_tracks(like, to, specs) if like else ([], {})

        def connect() -> Writer:
            return MediaWriter(
                to,
                specs | recoded,
                self._force,
                like=like,
                copied=copied,
                unchanged=unchanged,
                network=self._network,
            )

        waits = self._network.reconnect and to.is_network
        return _Reconnecting(to.name, connect) if waits else connect()

    def _route_other_tracks(
        self, like: MediaReader, to: Destination, written: Collection[str]
    ) -> tuple[list[int], dict[str, Spec]]:
        """Has the reader give the tracks that go round the graph to this output.

        Returns those that are copied, and by kind of item the specs of those to encode again.
        """
        made = {self._kind_of(port) for port in self._plan.outputs}
        read = [each.stream for each in (like.sound, like.pictures) if each]
        replaced = [stream.index for stream in read if stream.type in made]
        copied, recoded = other_tracks(like, to, written, replaced)
        like.carried |= set(copied)
        kinds = [like.decode_aside(index) for index in recoded]
        for kind in [*kinds, "packet"] if copied else kinds:
            self.passing.setdefault(kind, []).append(to.target)
        return copied, {kind: like.aside[kind].spec for kind in kinds}

    def _kind_of(self, port: str) -> str:
        return self._plan.outputs[port].outputs["out"].kind

    def _is_unchanged(self, port: str) -> bool:
        (edge,) = self._plan.outputs[port].sources.values()
        source = self._inputs.sources.get(edge.node)
        return source is not None and source is self._inputs.first_reader

    def _keep_transparency(self, port: str, to: Destination) -> None:
        path = transparency.picture_path(self._plan, port)
        sources = (self._inputs.sources.get(bound.name) for bound in path)
        readers = [x for x in sources if isinstance(x, MediaReader)]
        transparent = [x for x in readers if x.pictures and x.pictures.is_transparent]
        if not to.form.has_alpha or not transparent:
            return
        fix = "Write an opaque format, such as .mp4"
        if obstacle := transparency.obstacle(self._plan, port):
            problem = f"transparency cannot follow node '{obstacle.name}'"
        elif self._is_live:
            problem, fix = "a live run cannot keep transparency", "Run it on files"
        elif self._inputs.first_reader not in transparent:
            problem = "the output would be opaque, as the first input is"
            fix = "Put a transparent one first"
        else:
            self.mattes[port] = transparency.Mattes(self._plan, port)
            return
        self._encoding.refuse_unless_allowed("transparency", problem, fix)
