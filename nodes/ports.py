"""Where sound, pictures and features enter and leave a graph."""

from __future__ import annotations

from typing import Literal

from hopline.errors import HoplineError
from hopline.graph.node import FeatureInput, Sink, Source, Specs, require
from hopline.graph.spec import Spec


class AudioIn(Source):
    """The graph's input: a file, a pipe, a microphone or an array, at its own rate."""


class AudioOut(Sink):
    """The graph's output. It lasts as long as the input, and is aligned with it."""

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "audio")


class FeaturesOut(Sink):
    """An output of frames, such as Mel bands or probabilities: an array, or a .npy file."""

    kinds = ("features",)


class FeaturesIn(FeatureInput):
    """Passes features on. Given a .npy file, or after `from_features()`, the graph starts here."""


class VideoIn(Source):
    """The graph's pictures: a file, a camera, a network stream or an array, upright."""

    kinds = ("video",)
    colour: Literal["auto", "rgb", "native"] = "auto"
    """`native` leaves YCbCr as it is, which is faster and loses nothing. `auto` does so where
    frames can [stay in their planes](video.md#speed), and otherwise gives RGB."""


class VideoOut(Sink):
    """The graph's pictures: a file, a window, a network stream or an array."""

    kinds = ("video",)

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "video")


class MediaIn(Source):
    """Sound, where the input has any and the output can take it. Otherwise, pictures."""

    kinds = ("audio", "video")


class MediaOut(Sink):
    """Sound or pictures, whichever reaches it."""

    kinds = ("audio", "video")

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "video" if inputs["in"].kind == "video" else "audio")


class TextIn(Source):
    """The graph's text: a file, standard input, or strings from Python."""

    kinds = ("text",)

    def own_spec(self, channels: int) -> Spec:
        if channels != 1:
            raise HoplineError(f"text cannot have {channels} channels.\nLeave that out.")
        return Spec.text()


class TokensOut(Sink):
    """The graph's output of a codec's tokens: a .hop file, a pipe of one, or an array."""

    kinds = ("tokens",)

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "tokens")


class EventsOut(Sink):
    """Events: the terminal, a .jsonl, .srt, .vtt or .txt file, a pipe of JSON Lines, or a list."""

    kinds = ("events",)

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "events")
