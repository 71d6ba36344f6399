"""Opens a run's inputs, and plans the graph for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.graph.node import Node, Source
from hopline.graph.spec import Spec
from hopline.media import targets
from hopline.media.arrays import ArrayReader
from hopline.media.bitstream import BitstreamReader
from hopline.media.camera import Camera
from hopline.media.devices import Microphone
from hopline.media.formats import PICTURE_CODECS, format_of
from hopline.media.network import Network
from hopline.media.reader import MediaReader
from hopline.plan.plan import Plan
from hopline.run.depth import refuse_bytes_only_nodes
from hopline.run.frame_form import use_planes_if_possible


@dataclass(frozen=True)
class InputOptions:
    """The options that say how inputs are opened."""

    track: int | None = None
    start: float = 0
    rate: int | None = None
    channel: int | Sequence[int] | None = None
    size: tuple[int, int] | None = None
    network: Network = field(default_factory=Network)
    duration: float | None = None
    allowed_losses: tuple[str, ...] = ()
    codecs: tuple[str, ...] = ()
    """Those that the outputs were asked to have."""


def _takes_only_video(target: str, kinds: Sequence[str]) -> bool:
    if {"audio", "video"}.isdisjoint(kinds):
        return False  # its own writer judges the name, and knows which formats would do
    if targets.only_kind(target) or targets.is_array(target):
        return targets.device_kind(target) == "video"
    return not format_of(target).own("audio")


def _stores_all_chroma(target: str, codecs: Sequence[str]) -> bool:
    """Of a camera's frames. A codec that has no quality to set is lossless, or for editing."""
    names = ["raw"] if target.lower().endswith(".y4m") else codecs
    asked = (PICTURE_CODECS[name] for name in names if name in PICTURE_CODECS)
    return not targets.only_kind(target) and any(codec.coarsest is None for codec in asked)


class Inputs:
    """The open source of each input port, and the spec that it gives.

    Ports of different kinds that name one file or stream share its reader.
    """

    def __init__(
        self,
        graph: Graph,
        bound: Mapping[str, str],
        outputs: Mapping[str, str],
        how: InputOptions,
        closing: ExitStack,
    ) -> None:
        self.graph, self.options, self._closing = graph, how, closing
        self.is_live = any(map(targets.is_live, (*bound.values(), *outputs.values())))
        self._wants_video = bool(outputs) and all(
            _takes_only_video(target, graph.kinds(port)) for port, target in outputs.items()
        )
        # A window shows 8 bits, and events have no use for more.
        stores_frames = not all(map(targets.only_kind, outputs.values()))
        self._keeps_depth = stores_frames and "depth" not in how.allowed_losses
        self.sources: dict[str, Any] = {}
        """By port: a MediaReader, an ArrayReader, a Microphone or a Camera."""
        self.specs: dict[str, Spec] = {}
        self.busy: set[Any] = set()
        """Sources that a thread is still inside, which must not be closed under it."""
        # Sound comes first, so that the pictures of the same file find its reader.
        for port, target in sorted(bound.items(), key=lambda each: graph.kinds(each[0])):
            self.sources[port], self.specs[port] = self._open(port, target)
            is_media = isinstance(self.sources[port], MediaReader)
            if how.start and (targets.is_live(target) or not is_media):
                raise HoplineError(
                    f"the start option is for media files, not {targets.shown(target)}.\nRemove it."
                )
        self.array_colour = next((x.colour for x in self.specs.values() if x.colour), None)
        """That of the frames in a tap's array, which has all three planes at full size."""
        if self._suit_planes(outputs):
            self.specs |= use_planes_if_possible(self.graph.definition, self.sources, self.specs)

    def _suit_planes(self, outputs: Mapping[str, str]) -> bool:
        """Whether 4:2:0 holds all that these outputs would keep of the inputs."""
        filmed = [target for port, target in outputs.items() if "video" in self.graph.kinds(port)]
        has_camera = any(isinstance(source, Camera) for source in self.sources.values())
        return not any(
            targets.is_array(x) or (has_camera and _stores_all_chroma(x, self.options.codecs))
            for x in filmed
        )

    @property
    def first(self) -> Any:
        return next(iter(self.sources.values()))

    @property
    def seconds(self) -> float | None:
        """How long a run on files will be, as far as is known beforehand."""
        return self.options.duration or self.first.seconds

    @property
    def first_reader(self) -> MediaReader | None:
        """The one whose tags and other tracks the outputs take over."""
        in_order = (self.sources[port] for port in self.graph.inputs if port in self.sources)
        return next((each for each in in_order if isinstance(each, MediaReader)), None)

    def _keep(self, source: Any) -> Any:
        def close() -> None:
            if source not in self.busy:
                source.close()

        self._closing.callback(close)
        return source

    def _open(self, port: str, target: str) -> tuple[Any, Spec]:
        kinds, how = self.graph.kinds(port), self.options
        if kinds == ("text",):
            raise HoplineError(
                f"'{port}' takes text, which has no clock.\n"
                "Use `hopline run` on one text, or push it into a stream from `open`."
            )
        if kinds == ("tokens",):
            return self._open_tokens(port, target)
        if targets.is_array(target):
            self.graph = self.graph.from_features()
            array = self._keep(ArrayReader(target))
            return array, Spec.audio(16000, array.channels)  # until `plan` finds the features' own
        if (kind := targets.device_kind(target)) and kind not in kinds:
            raise HoplineError(
                f"'{port}' takes {kinds[0]}, which {targets.shown(target)} is not.\nName another."
            )
        if targets.is_microphone(target):
            microphone = Microphone(target, how.rate, how.channel)
            return microphone, microphone.spec
        if targets.is_camera(target):
            camera = self._keep(Camera(target, how.size, how.network))
            return camera, camera.spec
        reader = self._reader(target, kinds)
        is_silent = self._wants_video or not reader.tracks("audio")
        if kinds == ("video",) or ("video" in kinds and is_silent and reader.tracks("video")):
            as_rgb = getattr(self.graph.definition.nodes[port].node, "colour", "native") != "native"
            return reader, reader.decode_pictures(as_rgb, self._keeps_depth)
        return reader, reader.decode_sound(how.track)

    def _open_tokens(self, port: str, target: str) -> tuple[Any, Spec]:
        """A bitstream states its own spec. An array has to fit the port's."""
        if not targets.is_array(target):
            bitstream = self._keep(BitstreamReader(target))
            return bitstream, bitstream.spec
        array, node = self._keep(ArrayReader(target)), self.graph.definition.nodes[port].node
        spec = node.own_spec(array.channels) if isinstance(node, Source) else None
        assert spec
        array.expect(spec)
        return array, spec

    def _reader(self, target: str, kinds: tuple[str, ...]) -> MediaReader:
        for source in self.sources.values():
            is_same = isinstance(source, MediaReader) and source.target == target
            if is_same and kinds == ("video",) and not source.pictures:
                return source  # type: ignore[no-any-return]
        how = self.options
        reader: MediaReader = self._keep(
            MediaReader(target, self.is_live, how.start, how.network, how.duration)
        )
        return reader

    def plan(
        self, backend: str, stand_ins: Mapping[str, Node] | None = None, taps: Sequence[str] = ()
    ) -> Plan:
        """`stand_ins` take the places of the graph's nodes of those names."""
        graph, source = self.graph, self.first
        if stand_ins:
            nodes = {
                name: replace(each, node=stand_ins.get(name, each.node))
                for name, each in graph.definition.nodes.items()
            }
            graph = Graph(replace(graph.definition, nodes=nodes))
        if not graph.definition.entry:
            plan = graph.plan_for({name: self.specs[name] for name in graph.inputs}, backend, taps)
            refuse_bytes_only_nodes(plan)
            return plan
        plan = graph.plan_at_own_rate(source.channels, backend, taps)
        self.sources, self.specs = {graph.inputs[0]: source}, dict(plan.inputs)
        source.expect(plan.inputs[graph.inputs[0]])
        return plan
