"""When someone speaks."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hopline.events import Event, event_steps
from hopline.files import digest
from hopline.graph.chunk_program import ChunkProgram, Exportable
from hopline.graph.node import HostNode, Live, Mismatch, Specs, require
from hopline.graph.roles import Listener
from hopline.graph.spec import Spec
from hopline.models.header import read_header
from hopline.models.speech.configs import HOP, RATE
from hopline.nodes.base import BuiltIn
from hopline.nodes.chunk_programs import gate_program, vad_program
from hopline.nodes.weights import Weights
from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue
from hopline.units import IN_DECIBELS, Duration

Share = Annotated[float, Field(gt=0, lt=1)]
_NOTICE_SECONDS = 0.16  # most gaps inside a phrase are shorter
_GOES_ON_AT = 2 / 3  # of the threshold


def require_mono(inputs: Specs, port: str = "in") -> Spec:
    spec = require(inputs, port, "audio", RATE)
    if spec.channels > 1:
        raise Mismatch(
            port, "one channel", str(spec.channels), "Add before it:  mono: {type: downmix}"
        )
    return spec


def require_one_a_frame(inputs: Specs, port: str, fix: str) -> Spec:
    if (inputs[port].kind, inputs[port].shape) != ("features", (1,)):
        raise Mismatch(port, "one number a frame", inputs[port].form, fix)
    return inputs[port]


class SpeechProbability(BuiltIn):
    """Gives the chance that each 16 ms of mono 16 kHz audio is speech, at any level and offset.

    It looks 48 ms ahead.
    """

    model: Weights = "vad"
    """A shipped model, or a file that `hopline train` wrote."""

    def output_specs(self, inputs: Specs) -> Spec:
        read_header(Path(self.model), "vad")
        return Spec("features", require_mono(inputs).rate / HOP, (1,))

    def fingerprint(self) -> str:
        return digest(self.model)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.speech.detectors import Probabilities

        return Probabilities(storage.load(Path(self.model)))


class Vad(Listener, Exportable):
    """Turns a probability of speech, ours or Silero's, into starts and ends.

    Port `out` has the events, whose times are those of the speech itself. Port `active` is 1 from
    just before each start until its end is certain.
    """

    threshold: Live[Share] = 0.5
    """The probability from which speech begins. It goes on down to two thirds of this."""
    shortest: Duration = Fraction(64, 1000)
    """A sound must last this long to be speech. This adds latency."""
    pause: Duration = Fraction(400, 1000)
    """A silence this long ends the speech."""
    early_notice: bool = False
    """Also give `speech_pause` after 160 ms of silence, and `speech_resume` if speech goes on."""

    def output_specs(self, inputs: Specs) -> Specs:
        spec = require_one_a_frame(inputs, "in", "Connect a `speech_probability` node.")
        return {"out": Spec.events(spec.rate), "active": spec}

    def delay_steps(self, inputs: Specs) -> int:
        return max(math.ceil(self.shortest * inputs["in"].rate), 1)

    def _pause_steps(self, inputs: Specs) -> int:
        return max(math.ceil(self.pause * inputs["in"].rate), 1)

    def chunk_program(self, inputs: Specs) -> ChunkProgram:
        return vad_program(self.delay_steps(inputs), self._pause_steps(inputs), _GOES_ON_AT)

    def open(self, inputs: Specs) -> None:
        # All but the rate count frames. Saved state holds them under these names.
        self._rate = float(inputs["in"].rate)
        self._lead = self.delay_steps(inputs)  # a sound must last this long
        self._pause = self._pause_steps(inputs)
        self._position = 0
        self._run = 0  # the frames in a row, up to now, that were over the threshold
        self._heard_until = 0  # where the last speech ended, or how far the present one has come
        self._began = -1  # where the present speech began, or -1 while no one speaks

    def has_heard(self) -> bool:
        return self._heard_until > 0

    def _ending(self) -> list[Event]:
        """Ends the present speech, if there is any."""
        if self._began < 0:
            return []
        event = Event("speech_end", self._began / self._rate, self._heard_until / self._rate)
        self._began = -1
        return [event]

    def _notices(self, goes_on: bool) -> list[Event]:
        """A pause has the times that the end will have, unless the speech resumes."""
        times = self._began / self._rate, self._heard_until / self._rate
        late_by = self._position - self._heard_until - math.ceil(_NOTICE_SECONDS * self._rate)
        if goes_on:
            return [Event("speech_resume", *times)] if late_by > 0 else []
        return [Event("speech_pause", *times)] if late_by == 0 else []

    def _next_frame(self, chance: float, threshold: float) -> list[Event]:
        follows_speech = self._position > 0 and self._heard_until == self._position
        if self._run or follows_speech:
            threshold = threshold * _GOES_ON_AT
        is_speech = chance > threshold
        self._position += 1
        self._run = self._run + 1 if is_speech else 0
        is_long_enough = self._run >= self._lead
        # After a gap, a sound again has to last long enough before it extends the speech.
        goes_on = is_long_enough or (is_speech and follows_speech)
        events = self._notices(goes_on) if self.early_notice and self._began >= 0 else []
        if self._began < 0 and is_long_enough:
            self._began = self._position - self._run
            seconds = self._began / self._rate
            events.append(Event("speech_start", seconds, seconds))
        if self._began >= 0 and goes_on:
            self._heard_until = self._position
        elif self._position - self._run - self._heard_until >= self._pause:
            events += self._ending()
        return events

    def process(self, *chunks: Array) -> tuple[Array, Array]:
        (chances,) = chunks[0]
        # `active` is moved `_lead` frames earlier, so that it covers the start of each word.
        dropped = max(self._lead - self._position, 0)
        events = event_steps(len(chances))
        active = np.zeros((1, len(chances)), FLOAT)
        for index, threshold in enumerate(self.live("threshold", len(chances))):
            events[0, index] = self._next_frame(chances[index], threshold) or None
            active[0, index] = self._began >= 0
        return events, active[:, dropped:]

    def flush(self) -> tuple[Array, Array]:
        active = np.full((1, min(self._lead, self._position)), self._began >= 0, FLOAT)
        return event_steps(0, self._ending()), active


class Gate(HostNode, Exportable):
    """Turns audio down while no one speaks. It fades over 10 ms."""

    input_ports = ("in", "active")
    in_step = False
    db: Annotated[float, Field(ge=-120, le=0), IN_DECIBELS] = -60.0
    """The gain while it is closed."""

    def output_specs(self, inputs: Specs) -> Spec:
        require_one_a_frame(inputs, "active", "Connect a port such as `vad.active`.")
        return require(inputs, "in", "audio")

    @property
    def _floor(self) -> float:
        return float(10 ** (self.db / 20))

    @staticmethod
    def _fade_steps(inputs: Specs) -> int:
        return max(int(inputs["in"].rate) // 100, 1)

    def chunk_program(self, inputs: Specs) -> ChunkProgram:
        audio, fade = inputs["in"], self._fade_steps(inputs)
        return gate_program(audio.channels, inputs["active"].rate / audio.rate, fade, self._floor)

    def open(self, inputs: Specs) -> None:
        self._frames_a_sample = inputs["active"].rate / inputs["in"].rate
        self._audio = StepQueue(inputs["in"].shape, FLOAT)  # it waits here for its frames
        self._active = StepQueue((1,), FLOAT)
        self._recent = np.zeros(self._fade_steps(inputs))
        self._made = self._first_frame = 0

    def process(self, *chunks: Array) -> Array:
        self._audio.put(chunks[0])
        self._active.put(chunks[1])
        covered = math.ceil((self._first_frame + len(self._active)) / self._frames_a_sample)
        return self._gated(self._audio.take(covered - self._made))

    def flush(self) -> Array:
        self._active.put_zeros(math.ceil(len(self._audio) * self._frames_a_sample) + 1)
        return self._gated(self._audio.take())

    def _gated(self, audio: Array) -> Array:
        up, down = self._frames_a_sample.as_integer_ratio()
        # The frame of each sample, and last that of the next chunk's first.
        samples = self._made + np.arange(audio.shape[1] + 1)
        frames = samples * up // down - self._first_frame
        is_active = self._active.peek(len(self._active))[0, frames[:-1]]
        # A moving average over 10 ms turns each switch into a fade.
        size = len(self._recent)
        with_recent = np.append(self._recent, is_active)
        sums = with_recent.cumsum()
        gains = self._floor + (1 - self._floor) * (sums[size:] - sums[:-size]) / size
        self._recent = with_recent[-size:]
        self._made += audio.shape[1]
        self._first_frame += self._active.take(int(frames[-1])).shape[1]
        return np.asarray(audio * gains, FLOAT)

    def save(self) -> dict[str, Any]:
        queues = {"audio": self._audio, "active": self._active}
        waiting = {name: queue.peek(len(queue)) for name, queue in queues.items()}
        return waiting | {name: vars(self)[name] for name in ("_recent", "_made", "_first_frame")}

    def restore(self, saved: dict[str, Any]) -> None:
        for name, queue in (("audio", self._audio), ("active", self._active)):
            queue.take()
            queue.put(saved.pop(name))
        super().restore(saved)
