"""Whisper on one utterance: greedy decoding, with guards against loops and early stops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hopline.models.speech.configs import RATE
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.repetition import first_loop
from hopline.models.speech.transcript import Transcript
from hopline.models.speech.utterances import Samples, at_speaking_level, quietest_sample
from hopline.nodes.speech.whisper.alignment import token_starts
from hopline.nodes.speech.whisper.running import RunningWhisper
from hopline.nodes.speech.whisper.vocabulary import Vocabulary
from hopline.program.value import Array

_SURE_OF_SILENCE, _DOUBTFUL_TEXT = 0.6, -1.0  # the thresholds that Whisper's paper gives
_TOKENS_BETWEEN_CHECKS = 16  # for a loop
_SHORTEST_TO_HALVE_SECONDS = 2
_FEWEST_TOKENS_A_SECOND, _SPARE_SECONDS = 2, 1  # read English has over 3


@dataclass
class _Attempt:
    """One pass of the decoder over one utterance."""

    language: str
    silence: float
    """The chance that nobody speaks."""
    pieces: list[str] = field(default_factory=list)
    """The text of each token. A character that takes several tokens comes with the last."""
    attention: list[Array] = field(default_factory=list)
    log_chance: float = 0
    has_ended: bool = False

    @property
    def is_silent(self) -> bool:
        is_doubtful = self.log_chance / len(self.pieces) < _DOUBTFUL_TEXT
        return self.silence > _SURE_OF_SILENCE and is_doubtful

    @property
    def loops(self) -> bool:
        return first_loop(" ".join("".join(self.pieces).split())) is not None

    def transcript(self, frame_seconds: float) -> Transcript:
        attention = np.stack(self.attention)
        edges = (np.append(token_starts(attention), attention.shape[-1]) * frame_seconds).tolist()
        timed, first = [], 0
        for end, piece in enumerate(self.pieces, 1):
            if piece:
                timed.append((piece, (edges[first], edges[end])))
                first = end
        return Transcript.of(timed)


def _log_chances(logits: Array) -> Array:
    lowered = logits - logits.max()
    return np.asarray(lowered - np.log(np.exp(lowered).sum()))


class Whisper:
    """Turns an utterance into timed text. One thread may use it at a time."""

    def __init__(self, model: RunningWhisper, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._tokenizer = vocabulary.tokenizer

    def configure(self, threads: int, whole_window: bool) -> None:
        self._model.configure(threads, whole_window)

    def transcribe(
        self,
        samples: Samples,
        language: str | LanguageFollower,
        prompt: str = "",
        between_steps: Callable[[], None] = lambda: None,
    ) -> Transcript:
        """A text that loops, outgrows the decoder or stops early is made again, half by half.

        That keeps what someone really repeats, since each half holds fewer rounds of it.
        `between_steps` is called every few milliseconds, and may raise to give the text up.
        """

        def by_halves(language: str | LanguageFollower) -> Transcript:
            third = len(samples) // 3
            cut = third + quietest_sample(samples[third:-third])
            first, second = (
                self.transcribe(half, language, prompt, between_steps)
                for half in np.split(samples, [cut])
            )
            return first.then(second, cut / RATE)

        mel = self._model.mel
        if len(samples) > mel.frames * mel.frame_samples:  # some checkpoints have a short window
            return by_halves(language)
        attempt = self._attempt(at_speaking_level(samples), language, prompt, between_steps)
        if attempt.is_silent:
            return Transcript()
        whole, seconds = attempt.transcript(mel.frame_samples / RATE), len(samples) / RATE
        is_clean = attempt.has_ended and not attempt.loops
        is_sparse = len(attempt.pieces) < _FEWEST_TOKENS_A_SECOND * (seconds - _SPARE_SECONDS)
        if (is_clean and not is_sparse) or seconds < _SHORTEST_TO_HALVE_SECONDS:
            return whole.without_loops()
        halves = by_halves(attempt.language)
        # Slow speech is sparse too, and noise can give the same few words for each half.
        return whole if is_clean and len(halves.text) <= 2 * len(whole.text) + 1 else halves

    def _attempt(
        self,
        samples: Samples,
        language: str | LanguageFollower,
        prompt: str,
        between_steps: Callable[[], None],
    ) -> _Attempt:
        from tokenizers.decoders import DecodeStream

        model, vocabulary = self._model, self._vocabulary
        model.listen(samples, between_steps)
        # The language and the chance of silence come from the sound alone, whatever the prompt.
        chances = np.exp(_log_chances(model.read([vocabulary.start])[0]))
        language = self._language(language, chances, len(samples) / RATE)
        attempt = _Attempt(language, float(chances[vocabulary.no_speech]))
        tokens, length = vocabulary.task(language), 1
        if prompt_tokens := vocabulary.prompt(prompt):
            model.forget_tokens()
            tokens, length = [*prompt_tokens, vocabulary.start, *tokens], 0
        text = DecodeStream(skip_special_tokens=False)
        while (length := length + len(tokens)) <= vocabulary.room:
            between_steps()
            logits, attention = model.read(tokens)
            log_chances = _log_chances(logits)
            log_chances[vocabulary.suppressed] = -np.inf
            token = int(log_chances[: vocabulary.end + 1].argmax())
            attempt.has_ended = token == vocabulary.end
            attempt.log_chance += float(log_chances[token])
            attempt.attention.append(attention)
            piece = None if attempt.has_ended else text.step(self._tokenizer, token)
            attempt.pieces.append(piece or "")
            is_due = not len(attempt.pieces) % _TOKENS_BETWEEN_CHECKS
            if attempt.has_ended or (is_due and attempt.loops):
                break
            tokens = [token]
        return attempt

    def _language(self, asked: str | LanguageFollower, chances: Array, seconds: float) -> str:
        if not (languages := self._vocabulary.languages):
            return "en"
        if isinstance(asked, str):
            return asked
        return asked.choose({name: float(chances[x]) for name, x in languages.items()}, seconds)
