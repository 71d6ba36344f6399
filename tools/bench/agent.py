"""The local voice agent, spoken to through PortAudio. Its microphone also hears its own replies.

Each question comes while the last reply is still being spoken, so it is an interruption too. Both
times are read from one recording of the loopback.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np

import hopline
from hopline.errors import RunError
from hopline.program.value import Array
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.bench.loopback import RATE, Loopback
from hopline.tools.scoring.transcripts import word_errors

QUESTIONS = (
    "What is the capital of France?",
    "Can you tell me about the moon?",
    "How do I make a cup of tea?",
    "Why is the sky blue?",
    "What do cats like to eat?",
    "Who wrote Romeo and Juliet?",
    "How far away is the sun?",
    "What is a good way to learn to swim?",
    "Where do penguins live?",
    "Could you name a famous painter?",
)
_TURNS, _ASKERS_VOICE = 20, "en_US-john-medium"
_ECHO_DECIBELS, _LISTENING_SECONDS, _PATIENCE_SECONDS = -10, 0.7, 15
_AUDIBLE = 0.01  # of full scale
# The frames whose first appearance ends each stage. The detector's own share is what is left.
_STAGES = {
    "the rest of Whisper": "TranscriptionFrame",
    "the rest of Pipecat's turn analyser": "LLMFullResponseStartFrame",
    "SmolLM2's first clause": "TTSStartedFrame",
    "the voice's first sound": "TTSAudioRawFrame",
}
_END_OF_SPEECH = "VADUserStoppedSpeakingFrame"
Seen = list[tuple[str, float]]


def _add_echo(loopback: Loopback) -> dict[str, str]:
    """Returns the environment of a program whose speaker also reaches its microphone."""
    loopback.pactl("load-module", "module-remap-sink", "sink_name=room", "master=bus")
    loopback.pactl("set-sink-volume", "room", f"{10 ** (_ECHO_DECIBELS / 20):.4f}", "1.0")
    return loopback.environment | {"PULSE_SINK": "room"}


def _watch(processors: Sequence[Any]) -> Seen:
    """What they pass on, and when. One of Pipecat's observers would itself slow the agent."""
    seen = Seen()

    async def note(_: object, frame: object) -> None:
        if (name := type(frame).__name__) not in ("InputAudioRawFrame", "OutputAudioRawFrame"):
            seen.append((name, time.monotonic()))

    for processor in processors:
        processor.add_event_handler("on_before_push_frame", note)
    return seen


async def _until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(f"the agent gave no {what} within {_PATIENCE_SECONDS} s.")
        await asyncio.sleep(0.05)


async def _ask(loopback: Loopback, question: Array, seen: Seen) -> Seen:
    """Returns the frames from the question's last pause on, once the reply has begun."""
    seen.clear()

    def since_the_end() -> Seen:
        ends = [index for index, (name, _) in enumerate(seen) if name == _END_OF_SPEECH]
        return seen[ends[-1] :] if ends else []

    with loopback.speaking(question) as player:
        await _until(lambda: player.poll() is not None, "time to speak")
    await _until(lambda: "BotStartedSpeakingFrame" in dict(since_the_end()), "reply")
    frames = since_the_end()
    await asyncio.sleep(_LISTENING_SECONDS)
    return frames


async def _converse(
    loopback: Loopback, questions: Sequence[Array], seconds: float
) -> tuple[list[Seen], list[Array], list[Any]]:
    from hopline.tools import voice_agent  # first, since it sets up ONNX Runtime

    # isort: split
    from loguru import logger
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.workers.runner import WorkerRunner

    from hopline.adapters.pipecat import HoplineLLMService, LocalModel

    logger.disable("pipecat")
    history, ready = LLMContext([{"role": "system", "content": voice_agent.RULES}]), asyncio.Event()
    worker = voice_agent.agent(llm := HoplineLLMService(LocalModel()), history, ready)
    assert llm.previous
    turns, seen = list[Seen](), _watch([llm.previous.previous, llm, llm.next])
    await (runner := WorkerRunner(handle_sigint=False)).add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        await asyncio.wait_for(ready.wait(), 600)
        with loopback.recording() as channels:
            await asyncio.sleep(2)  # PulseAudio's delays move after a client has joined
            until = time.monotonic() + seconds
            for question in questions:
                if time.monotonic() < until:
                    turns.append(await _ask(loopback, question, seen))
    finally:
        await runner.cancel()
        await running
    return turns, channels, history.get_messages()


def _stretches(signal: Array, least_gap: float) -> list[tuple[float, float]]:
    """The start and the end of each sound, in seconds."""
    times = np.flatnonzero(abs(signal) > _AUDIBLE) / RATE
    return [(x[0], x[-1]) for x in np.split(times, np.flatnonzero(np.diff(times) > least_gap) + 1)]


def _row(what: str, seconds: Sequence[float]) -> dict[str, Any]:
    median, worst = 1000 * np.percentile(seconds, [50, 100]) if seconds else (math.nan, math.nan)
    return {
        "time": what,
        "turns": len(seconds),
        "median ms": float(median),
        "worst ms": float(worst),
    }


def _marks(frames: Seen) -> list[float]:
    """Each is looked for after the last, since the interrupted reply has such frames too."""
    rest, names = iter(frames), (_END_OF_SPEECH, *_STAGES.values())
    return [next(seconds for name, seconds in rest if name == wanted) for wanted in names]


def _figures(turns: list[Seen], microphone: Array, speaker: Array) -> Rows:
    asked = _stretches(microphone - 10 ** (_ECHO_DECIBELS / 20) * speaker, least_gap=0.8)
    if len(asked) != len(turns):
        raise RunError(f"the recording has {len(asked)} questions, and not {len(turns)}.")
    sounding = np.flatnonzero(abs(speaker) > _AUDIBLE) / RATE
    waits = [sounding[sounding > end][0] - end for _, end in asked]
    # A reply that was already silent, in a pause or at its end, would flatter the agent.
    overlaps = [sounding[(sounding > start) & (sounding < end)] - start for start, end in asked]
    rows = [_row("from the end of a question to the reply's first sound", waits)]
    marks = np.array([_marks(frames) for frames in turns])
    unexplained = waits - (marks[:, -1] - marks[:, 0])
    rows.append(_row("  the devices, the filters and the detector's pause", list(unexplained)))
    rows += [_row(f"  {x}", list(y)) for x, y in zip(_STAGES, np.diff(marks).T, strict=True)]
    silencing = [times[-1] for times in overlaps if len(times)]
    return [*rows, _row("from the start of an interruption to silence", silencing)]


def _is_a_question(text: str) -> bool:
    """Whisper may mishear a word. A turn that differs by more is a fragment, or an echo."""
    return any(word_errors(question, text)[0] <= 1 for question in QUESTIONS)


def run(seconds: float = math.inf) -> Rows:
    if not importlib.util.find_spec("pipecat"):
        return [{"note": NOT_INSTALLED}]
    asker = hopline.load("speak", voice=_ASKERS_VOICE)
    sounds = [asker.process(text, RATE)["speech"] for text in QUESTIONS]
    questions = [0.5 * x / abs(x).max() for x in itertools.islice(itertools.cycle(sounds), _TURNS)]
    with (
        contextlib.closing(Loopback()) as loopback,
        mock.patch.dict(os.environ, _add_echo(loopback)),
    ):
        turns, channels, messages = asyncio.run(_converse(loopback, questions, seconds))
    heard = [message["content"] for message in messages if message["role"] == "user"]
    others = [text for text in heard if not _is_a_question(text)]
    history = {
        "time": "(turns in the history)",
        "turns": len(heard),
        "not asked": " | ".join(others),
    }
    return [*_figures(turns, *channels), history]
