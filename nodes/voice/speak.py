"""Text to speech, with sound before the sentence has been computed."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo

from hopline.errors import HoplineError, HoplineWarning
from hopline.events import Event, Word, event_steps
from hopline.graph.node import Specs, locate, require
from hopline.graph.roles import Speaks
from hopline.graph.spec import Spec
from hopline.models.voice.config import is_voice_name, model_file, read_config
from hopline.models.voice.phonemes import Pronunciation, pronounce
from hopline.models.voice.phrases import PhraseCutter
from hopline.nodes.voice.compiled import Delivery
from hopline.nodes.voice.synthesis import load_voice, start_verified
from hopline.program.value import FLOAT, Array
from hopline.text import END_OF_TEXT, text_in
from hopline.threads import allowed_cores
from hopline.units import Duration

_FADE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 10
# The encoder's memory grows with the square of this. Only numbers and symbols make so many.
_MOST_IDS = 1000
_Scale = Annotated[float, Field(ge=0, le=2)]


def _voice(voice: str, info: ValidationInfo) -> str:
    """A file or a folder wins over a published name."""
    if (path := locate(voice, info)).exists():
        return str(path.with_suffix("") if path.name.endswith(".onnx.json") else path)
    if not is_voice_name(voice):
        raise ValueError("there is no such file or folder, nor is it a name like en_US-john-medium")
    return voice


class Speak(Speaks):
    """Speaks text with a Piper voice, a phrase at a time. It needs the program espeak-ng.

    Its output `out` is the sound. `words` has a final event for each phrase, with the times of its
    words, which comes with the phrase's first sound.
    """

    voice: Annotated[str, AfterValidator(_voice)] = "en_US-ljspeech-medium"
    """A name in `rhasspy/piper-voices`, a voice's .onnx file, or a folder with one."""
    speaker: int | str = 0
    """The speaker, in a voice that has several: a number from 0, or a name."""
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1
    """How many times as fast as the voice's own pace."""
    pause: Duration = Fraction(1, 5)
    """The silence between two phrases."""
    comma_after: Annotated[int, Field(ge=0)] = 120
    """A comma ends a phrase of this many characters. Fewer start sooner, and sound less fluent."""
    noise_scale: _Scale | None = None
    """How much the sound varies by chance. Default: the voice's own."""
    noise_w: _Scale | None = None
    """How much the lengths of the phonemes vary by chance. Default: the voice's own."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Picks those chance variations. With one seed, a phrase always sounds the same."""

    def __post_init__(self) -> None:
        if self.pause > _LONGEST_PAUSE_SECONDS:
            raise ValueError(f"pause may be at most {_LONGEST_PAUSE_SECONDS}s")

    def output_specs(self, inputs: Specs) -> Specs:
        require(inputs, "in", "text")
        config = read_config(self.voice)
        config.speaker_number(self.speaker)
        sound = Spec.audio(config.rate, 1)
        return {"out": sound, "words": Spec.events(sound.rate)}

    def open(self, inputs: Specs) -> None:
        self._config = config = read_config(self.voice)
        pronounce("1", config)  # a missing espeak-ng or language shows before any long wait
        delivery = Delivery(
            config.speaker_number(self.speaker),
            config.noise_scale if self.noise_scale is None else self.noise_scale,
            config.length_scale / self.speed,
            config.noise_w if self.noise_w is None else self.noise_w,
            self.seed,
        )
        voice = load_voice(model_file(self.voice))
        self._synthesiser = synthesiser = start_verified(voice, delivery, self.runs_on_backend)
        threads = self.runs_on_threads or (allowed_cores() if self.runs_on_files else None)
        synthesiser.use_threads(threads or synthesiser.threads_to_keep_up(config.rate))
        self._fade_samples = round(_FADE_SECONDS * config.rate)
        self._position = 0  # the samples that it has returned
        self._unknown: set[str] = set()
        self._forget_text()

    def _forget_text(self) -> None:
        self._cutter = PhraseCutter(self._config.language, self.comma_after)
        self._phrases, self._waiting = deque[str](), 0
        self._pieces: Iterator[Array] = iter(())
        self._samples_left = 0  # of the present phrase, that have not been computed
        self._held = np.zeros(0, FLOAT)  # kept back, so that a fade is always at hand
        self._follows_phrase = False

    @property
    def has_more(self) -> bool:
        return bool(self._samples_left or self._phrases)

    @property
    def waiting_characters(self) -> int:
        return self._waiting

    def process(self, *chunks: Array) -> Any:
        self._add(text_in(chunks[0]))
        return self._next_piece()

    def flush(self) -> Any:
        self._add(END_OF_TEXT)
        pieces = []
        while self.has_more:
            pieces.append(self._next_piece())
        return [np.concatenate(port, -1) for port in zip(*pieces, strict=True)]

    def cancel(self, silence_seconds: float) -> Any:
        fade = self._held * np.cos(np.linspace(0, np.pi / 2, len(self._held), dtype=FLOAT)) ** 2
        self._forget_text()
        return self._returned(np.append(fade, self._silence(silence_seconds if len(fade) else 0)))

    def save(self) -> dict[str, Any]:
        raise HoplineError(
            f"node '{self.name}' speaks, and its state cannot be saved.\n"
            "Give the rest of the text to a new stream."
        )

    def _add(self, text: str) -> None:
        phrases = self._cutter.add(text)
        self._phrases += phrases
        self._waiting += sum(map(len, phrases))

    def _silence(self, seconds: float) -> Array:
        return np.zeros(math.ceil(seconds * self._config.rate), FLOAT)

    def _returned(self, sound: Array, events: Sequence[Event] = ()) -> tuple[Array, Array]:
        self._position += len(sound)
        return sound[None], event_steps(len(sound), events)

    def _next_piece(self) -> tuple[Array, Array]:
        sound, events = self._held, []
        if not self._samples_left and (phrase := self._next_phrase()):
            # The pause comes before a phrase, so that none delays the start or the end of a text.
            sound = self._silence(float(self.pause) if self._follows_phrase else 0)
            events = [self._begin(phrase, self._position + len(sound))]
        if self._samples_left:
            piece = next(self._pieces)
            sound, self._samples_left = np.append(sound, piece), self._samples_left - len(piece)
        given = max(len(sound) - self._fade_samples, 0) if self._samples_left else len(sound)
        self._held = sound[given:]
        return self._returned(sound[:given], events)

    def _next_phrase(self) -> Pronunciation | None:
        """None if no phrase waits, or if the next one has nothing to say."""
        if not self._phrases:
            return None
        text = self._phrases.popleft()
        self._waiting -= len(text)
        if text == END_OF_TEXT:
            self._follows_phrase = False
            return None
        phrase = pronounce(text, self._config)
        if len(phrase.ids) > _MOST_IDS and len(text) > 1:
            middle = text.rfind(" ", 0, len(text) // 2) + 1 or len(text) // 2
            self._phrases.extendleft([text[middle:], text[:middle]])
            self._waiting += len(text)
            return self._next_phrase()
        if new := phrase.unknown - self._unknown:
            self._unknown |= new
            message = f"the voice has no sound for {', '.join(sorted(new))}, which is left out"
            warnings.warn(f"node '{self.name}': {message}", HoplineWarning, stacklevel=2)
        return phrase if phrase.words else None

    def _begin(self, phrase: Pronunciation, first_sample: int) -> Event:
        starts, self._pieces = self._synthesiser.begin(phrase.ids)
        self._samples_left, self._follows_phrase = int(starts[-1]), True
        seconds = ((first_sample + starts) / self._config.rate).tolist()
        words = tuple(
            Word(text, round(seconds[first], 3), round(seconds[end], 3))
            for text, first, end in phrase.words
        )
        text = " ".join(word.text for word in words)
        return Event("final", seconds[0], seconds[-1], text, words=words)
