"""Speech to text, as it is spoken."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hopline.engine.worker import Backlog
from hopline.errors import HoplineError, HoplineWarning, suggest
from hopline.events import Event, event_steps, events_in
from hopline.graph.node import Live, Specs, require
from hopline.graph.roles import Listener
from hopline.graph.spec import Spec
from hopline.models import hub
from hopline.models.speech.configs import RATE
from hopline.models.speech.languages import LanguageFollower
from hopline.models.speech.transcript import Transcript
from hopline.models.speech.utterances import quietest_sample
from hopline.nodes.speech.activity import require_mono
from hopline.nodes.speech.recogniser import Utterance, recogniser_for
from hopline.nodes.speech.whisper.vocabulary import vocabulary_of
from hopline.nodes.weights import AnyModel
from hopline.program.value import FLOAT, Array
from hopline.runtime.queue import StepQueue
from hopline.threads import allowed_cores
from hopline.units import Duration

# In seconds.
_MARGIN = 0.25  # of sound around an utterance, which the recogniser gets too
_REMEMBERED = 3  # of sound that is kept in silence, since a start is announced late
_LONGEST = 24  # an utterance is cut here, to fit Whisper's window
_CUT_WITHIN = 6  # at the quietest moment of this much before
_MOST_WAITING = 600  # of speech, for one stream


def _norwegian_is_no_flag(language: object) -> object:
    """Its code is `no`, which YAML reads as false."""
    return "no" if language is False else language


@dataclass(frozen=True)
class _Asked:
    """A stretch of speech that the recogniser has been given, and the text that it will return."""

    start: float
    end: float
    first_second: float
    """Of the sound that the recogniser got, which has a margin."""
    utterance: Utterance
    result: Future[Transcript]

    def final_events(self) -> list[Event]:
        transcript = self.result.result()
        words = transcript.words(self.first_second, self.start, self.end)
        return [Event("final", self.start, self.end, transcript.text, words=words)]

    def give_up(self) -> None:
        self.utterance.is_wanted = False
        self.result.cancel()

    def later(self) -> Future[list[Event]]:
        """The final events, for a reader who may wait for them."""
        events = Future[list[Event]]()

        def deliver(result: Future[Transcript]) -> None:
            if result.cancelled():
                events.set_result([])
            elif error := result.exception():
                events.set_exception(error)
            else:
                events.set_result([event for event in self.final_events() if event.text])

        self.result.add_done_callback(deliver)
        return events


class Captions(Listener):
    """Transcribes each stretch of speech with Whisper: partial texts as it goes, then a final one.

    The recogniser has its own thread, so audio never waits for it. A run on files does wait, and
    gives only final texts. With `early_notice` on the `vad`, work on a final text begins during the
    pause that ends its speech.
    """

    input_ports = ("in", "speech")
    in_step = False
    model: AnyModel = "openai/whisper-base"
    """A Whisper model on Hugging Face, or a folder."""
    language: Live[Annotated[str, BeforeValidator(_norwegian_is_no_flag)]] = "auto"
    """A code such as `en` or `fr`. `auto` follows the language from one utterance to the next."""
    prompt: Live[Annotated[str, Field(max_length=4000)]] = ""
    """Names and jargon to expect, spelt as they should be written. At most 223 tokens."""
    partials: Duration = Fraction(1)
    """How often a partial text is asked for. 0 turns them off."""
    whole_window: bool = False
    """Encode all of the padding in Whisper's 30 s, and not a sample. This takes longer."""

    def __post_init__(self) -> None:
        self.language = self.language.lower()

    def check_setting(self) -> None:
        folder = hub.fetch(self.model)
        if hub.read_json(folder / "config.json").get("model_type") != "whisper":
            raise HoplineError(f"{self.model} is not a Whisper model.\nUse openai/whisper-base.")
        vocabulary = vocabulary_of(folder)
        vocabulary.prompt(self.prompt)
        known = ["auto", *(vocabulary.languages or ["en"])]
        if self.language not in known:
            raise HoplineError(
                f"its model has no language '{self.language}'.\n{suggest(self.language, known)}"
            )

    def output_specs(self, inputs: Specs) -> Spec:
        require_mono(inputs)
        self.check_setting()
        return require(inputs, "speech", "events")

    def open(self, inputs: Specs) -> None:
        recogniser = recogniser_for(hub.fetch(self.model), self.runs_on_backend)
        # Only a device, or the other streams of a pool, cannot wait for the recogniser.
        can_wait = not (self.runs_live or self.runs_in_pool)
        self._backlog = Backlog(recogniser, _MOST_WAITING, waits_when_full=can_wait)
        self._threads = self.runs_on_threads or allowed_cores()
        self._audio = StepQueue((), FLOAT)
        self._first_sample = 0  # the position of the oldest sample in `_audio`
        self._clock = 0  # the steps that have come on the port `speech`
        self._clock_rate = inputs["speech"].rate
        self._began: float | None = None  # when the present utterance began
        self._follower = LanguageFollower()
        self._finals: deque[_Asked] = deque()
        self._flushed: list[_Asked] = []  # the finals that were still due at the flush
        self._has_given_text = False
        self._partial: _Asked | None = None
        self._paused_at: float | None = None  # where the utterance ends, unless speech resumes
        self._early: _Asked | None = None  # the final text for that case
        self._early_settings = self._settings()
        self._asked_until = 0.0  # how far the last partial text reaches
        self._last_words: list[str] = []
        self._settled: list[str] = []
        self._has_shown_partial = False

    def has_heard(self) -> bool:
        return self._has_given_text or any(asked.result.result().text for asked in self._flushed)

    def _settings(self) -> tuple[str, str]:
        return self.setting("language"), self.setting("prompt")

    def _ask(
        self, end: float, kind: Literal["partial", "early", "final"], margin_after: float = 0
    ) -> _Asked:
        """For the text of the present utterance, up to `end`."""
        assert self._began is not None
        first = max(round((self._began - _MARGIN) * RATE) - self._first_sample, 0)
        last = round((end + margin_after) * RATE) - self._first_sample
        language, prompt = self._settings()
        # Any text but a final one may be dropped, so it must not sway later choices.
        follower = self._follower if kind == "final" else copy.copy(self._follower)
        utterance = Utterance(
            self._audio.peek(last)[first:].copy(),
            follower if language == "auto" else language,
            prompt,
            self._threads,
            self.whole_window,
            gives_way=kind == "partial",
        )
        seconds = end - self._began if kind == "final" else 0  # the others take no room
        result = self._backlog.submit(utterance, seconds, is_optional=kind == "partial")
        return _Asked(self._began, end, (self._first_sample + first) / RATE, utterance, result)

    def _ask_early(self, heard_until: float) -> None:
        """During a pause, as soon as all the sound has come that the final text would get."""
        if self._paused_at is None or self._began is None or self._early or self.runs_on_files:
            return
        has_come = heard_until >= self._paused_at + _MARGIN
        # An earlier final text may still change the follower, and it comes first anyway.
        is_next = all(asked.result.done() for asked in self._finals)
        if has_come and is_next and self._paused_at <= self._began + _LONGEST:
            if self._partial and not self._partial.result.done():  # it would give way
                self._partial.give_up()
                self._partial, self._asked_until = None, 0
            self._early_settings = self._settings()
            self._early = self._ask(self._paused_at, "early", _MARGIN)

    def _resume(self) -> None:
        """The pause was not the end. The text that was begun early may serve as a partial one."""
        early, self._early, self._paused_at = self._early, None, None
        if early and self._is_partial_due(early.end + _MARGIN) and not early.result.cancel():
            early.utterance.gives_way = True
            self._partial, self._asked_until = early, early.end + _MARGIN
        elif early:
            early.give_up()

    def _is_partial_due(self, now: float) -> bool:
        if self._began is None or self._partial or not self.partials:
            return False
        return bool(now >= max(self._asked_until, self._began) + self.partials)

    def _finish(self, end: float, is_cut: bool = False) -> None:
        """Asks for the present utterance's final text. If it `is_cut`, the next begins at once."""
        early = self._early
        is_same = early and (early.start, early.end) == (self._began, end) and not is_cut
        if early and is_same and self._early_settings == self._settings():
            if isinstance(early.utterance.language, LanguageFollower):
                self._follower = early.utterance.language
            self._finals.append(early)
            early = None
        elif self._backlog.is_full and not self._backlog.waits_when_full:
            warnings.warn(
                "the recogniser is minutes behind, so some speech gets no caption",
                HoplineWarning,
                2,
            )
        else:
            self._finals.append(self._ask(end, "final", 0 if is_cut else _MARGIN))
        for asked in filter(None, (self._partial, early)):
            asked.give_up()
        if is_cut:  # so that the next utterance's margin does not repeat a word
            self._forget(round(end * RATE) - self._first_sample)
        self._began = end if is_cut else None
        self._partial = self._early = self._paused_at = None
        self._last_words, self._settled = [], []

    def _forget(self, count: int) -> None:
        self._first_sample += len(self._audio.take(max(count, 0)))

    def _quietest_moment(self, latest: float) -> float:
        """Where speech that goes on past Whisper's window is best cut."""
        first = round((latest - _CUT_WITHIN) * RATE) - self._first_sample
        samples = self._audio.peek(first + _CUT_WITHIN * RATE)[first:]
        return latest - _CUT_WITHIN + quietest_sample(samples) / RATE

    def _cut_long_speech(self, until: float) -> None:
        while self._began is not None and until > self._began + _LONGEST:
            self._finish(self._quietest_moment(self._began + _LONGEST), is_cut=True)

    def process(self, *chunks: Array) -> Array:
        self._audio.put(chunks[0][0])
        heard_until = (self._first_sample + len(self._audio)) / RATE
        for event in events_in(chunks[1]):
            if event.type == "speech_start":
                self._began = event.start
            elif event.type == "speech_pause":
                self._paused_at = event.end
            elif event.type == "speech_resume":
                self._resume()
            elif event.type == "speech_end" and self._began is not None:
                self._cut_long_speech(min(event.end, heard_until))
                self._finish(max(event.end, self._began))
        count = chunks[1].shape[-1]
        self._clock += count
        now = min(float(self._clock / self._clock_rate), heard_until)
        self._cut_long_speech(now - _REMEMBERED)
        self._ask_early(heard_until)
        kept_from = now - _REMEMBERED if self._began is None else self._began - _MARGIN
        self._forget(math.floor(kept_from * RATE) - self._first_sample)
        if not count:
            return event_steps(0)
        return event_steps(count, self._final_events() + self._partial_events(now))

    def _final_events(self) -> list[Event]:
        events = []
        while self._finals and (self.runs_on_files or self._finals[0].result.done()):
            asked = self._finals.popleft()
            # An empty one is given only to take back a partial text.
            events += [e for e in asked.final_events() if e.text or self._has_shown_partial]
            self._has_shown_partial = False
            self._has_given_text |= bool(asked.result.result().text)
        return events

    def _partial_events(self, now: float) -> list[Event]:
        if self._began is None or self._finals or self.runs_on_files or not self.partials:
            return []
        events = []
        if (asked := self._partial) and asked.result.done():
            self._partial = None
            if not asked.result.cancelled() and (words := asked.result.result().text.split()):
                events = [self._settle(words, asked)]
        if self._paused_at is None and self._is_partial_due(now):
            self._partial = self._ask(now, "partial")
            self._asked_until = now
        return events

    def _settle(self, words: list[str], asked: _Asked) -> Event:
        """Words on which two passes in a row agree are not changed again before the final text."""
        pairs = zip(words[:-1], self._last_words, strict=False)
        agreed = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self._settled += words[len(self._settled) : agreed]
        self._last_words = words
        self._has_shown_partial = True
        text = " ".join(self._settled + words[len(self._settled) :])
        return Event("partial", asked.start, asked.end, text, settled=len(" ".join(self._settled)))

    def flush(self) -> Array:
        """It does not wait: whoever reads the events does, so a pool's other streams go on."""
        self._flushed, self._finals = list(self._finals), deque()
        return event_steps(0, [asked.later() for asked in self._flushed])

    def close(self) -> None:
        for asked in filter(None, (*self._finals, self._partial, self._early)):
            asked.give_up()

    def save(self) -> dict[str, Any]:
        raise HoplineError("a stream with captions cannot be saved.\nSave one without them.")
