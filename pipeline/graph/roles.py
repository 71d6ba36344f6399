"""Roles that a node can take, so that an engine or a run can serve it without knowing its type."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from hopline.graph.node import HostNode, Node, Specs, TensorNode
from hopline.graph.spec import Spec
from hopline.program.value import Array
from hopline.runtime.resampler import Padding
from hopline.sinc import RateChange

OnFiles = Literal["follow", "start_measured", "exact"]


class ChangesRate(Node):
    """Resamples its one input. It only says how: the engine does the work, for all slots at once.

    A subclass declares `keep_offset` as a parameter.
    """

    if TYPE_CHECKING:
        keep_offset: bool

    def rate_change(self, inputs: Specs) -> RateChange:
        raise NotImplementedError

    def padding(self, inputs: Specs) -> Padding:
        if self.keep_offset:
            return "offset"
        return "silence" if inputs["in"].kind == "audio" else "held"


class Normaliser(TensorNode):
    """Brings its input to a loudness, which a run on files may measure first.

    A subclass declares these four attributes as its parameters.
    """

    if TYPE_CHECKING:
        lufs: float
        start_gain: float
        most_gain: float
        on_files: OnFiles

    def weights_of_channels(self, spec: Spec) -> tuple[float, ...]:
        """What each channel's power counts for in the loudness."""
        raise NotImplementedError

    def with_measured_gain(self, decibels: float) -> Node:
        """The node that takes its place: one that starts at this gain or, if `exact`, keeps it."""
        raise NotImplementedError


class LimitsPeaks:
    """Takes a little loudness away, which an exact `Normaliser` just before it makes up for."""


class Listener(HostNode):
    """Finds something in sound. A run on files warns if it found nothing."""

    listens_for: ClassVar[str] = "speech"

    def has_heard(self) -> bool:
        raise NotImplementedError


class Speaks(HostNode):
    """Makes sound from text, a piece for each call of `process`, so that none has to wait for long.

    While it `has_more`, the engine calls it at each run, if need be with an empty chunk.
    """

    @property
    def has_more(self) -> bool:
        raise NotImplementedError

    @property
    def waiting_characters(self) -> int:
        """Those that it has been given, and has not begun to speak."""
        raise NotImplementedError

    def cancel(self, silence_seconds: float) -> Any:
        """Drops all that it has not returned. Returns a fade, and after that this much silence."""
        raise NotImplementedError


class MovesPixels:
    """Cuts, scales or places frames, and does the same to their transparency."""

    def moved_matte(self, mattes: list[Array], output: Spec) -> Array:
        """From the (height, width) matte of each input's frame, that of the output's."""
        raise NotImplementedError


class BlocksTransparency:
    """What it makes opaque or transparent depends on more than the frames' sizes."""


class RepeatsFrames:
    """May give an earlier frame's result in place of the present one's."""

    def repeats_frames(self, inputs: Specs) -> bool:
        return True


class HidesRoom:
    """Hides where a person is, so a run lets no picture or place go round the graph."""

    def hides_room(self, inputs: Specs) -> bool:
        return True


class RemovesPictureNoise:
    """Its frames need far fewer bits than its input's, so a run may spare the encoder's search."""


class NeedsSameFrames:
    """Its inputs must all come from the same frame, as a picture and its mask must."""
