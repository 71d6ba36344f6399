"""The example agent, with its real models, in a simulated room with echo."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from scipy.signal import butter, sosfilt

from support.echo_room import RATE, Room, running, until

# isort: split
from pipecat.frames import frames
from pipecat.observers.base_observer import BaseObserver
from pipecat.processors.aggregators.llm_context import LLMContext

import hopline
from hopline.adapters import pipecat as parts
from hopline.tools import voice_agent
from hopline.tools.bench.loopback import Loopback

from support.graphs import noise
from support.programs import ROOT, require


def test_the_manual_shows_the_example_as_it_is():
    assert (ROOT / "tools/voice_agent.py").read_text() in (
        ROOT / "docs/voice-agents.md"
    ).read_text()


@pytest.mark.parametrize("side", ["input", "output"])
def test_without_a_sound_device_it_says_so_and_ends(side, monkeypatch):
    monkeypatch.setattr(voice_agent.pyaudio, "PyAudio", audio := mock.Mock())
    getattr(audio(), f"get_default_{side}_device_info").side_effect = OSError("No such device")
    with pytest.raises(SystemExit, match=r"No such device\.\nConnect a microphone and a speaker"):
        voice_agent.require_devices()


@pytest.mark.parametrize("module", ["pipecat", "pyaudio"])
def test_without_its_extra_it_says_how_to_add_that(module):
    program = f"import sys; sys.modules['{module}'] = None; import hopline.tools.voice_agent"
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"needs {module}, from the `pipecat` extra.\nRun: " in said


def test_it_turns_off_usage_reports_before_it_imports_pipecat(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = """
import os, sys
def stop(event, arguments):
    if event == "import" and arguments[0].startswith("pipecat"):
        os._exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)
sys.addaudithook(stop)
import hopline.tools.voice_agent
sys.exit(2)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


SPEAKER_BUFFER = """
import asyncio
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.transports.local.audio import LocalAudioTransportParams
from pipecat.workers.runner import WorkerRunner
from hopline.tools.voice_agent import LocalTransport

async def main():
    transport = LocalTransport(LocalAudioTransportParams(audio_out_enabled=True))
    worker, runner = PipelineWorker(Pipeline([transport.output()])), WorkerRunner()

    @worker.event_handler("on_pipeline_started")
    async def tell(*_):
        print(transport.output()._out_stream.get_output_latency())
        await runner.cancel()

    await runner.add_workers(worker)
    await runner.run()

asyncio.run(main())
"""


@pytest.mark.loopback
def test_the_speaker_outlasts_a_wait_for_a_core_and_still_falls_silent_soon():
    require("pulseaudio")
    with contextlib.closing(Loopback()) as loop:
        said = subprocess.check_output([sys.executable, "-c", SPEAKER_BUFFER], env=loop.environment)
    assert 0.015 < float(said) < 0.03


def cough():
    """Two bursts of breath that die away, each with a short grunt."""
    time = np.arange(int(0.3 * RATE)) / RATE
    breath = sosfilt(
        butter(2, [250, 3500], "band", fs=RATE, output="sos"), noise(len(time), level=1)
    )
    grunt = np.sign(np.sin(2 * np.pi * (220 - 200 * time) * time)) * (time > 0.12)
    return np.tile((0.4 * breath + 0.2 * grunt) * np.exp(-time / 0.09), 2).astype("f")


class Progress(BaseObserver):
    """What the model wrote, and how much of the microphone's sound the turn-taking has had."""

    def __init__(self):
        super().__init__()
        self.written, self.seconds, self.has_replied = [], 0, False

    async def on_push_frame(self, data):
        source, frame = type(data.source).__name__, data.frame
        if isinstance(frame, frames.InputAudioRawFrame) and source == "LLMUserAggregator":
            self.seconds += len(frame.audio) / 2 / RATE
        elif isinstance(frame, frames.LLMTextFrame) and source == "HoplineLLMService":
            self.written.append(frame.text)
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self.has_replied = True


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_answers_goes_on_after_a_cough_and_keeps_only_what_was_heard(monkeypatch):
    speak = hopline.load("speak", seed=1)
    first, second = (
        speak.process(text, RATE)["speech"]
        for text in ("Can you tell me about the moon?", "What is the capital of France?")
    )
    monkeypatch.setattr(voice_agent, "gc", mock.Mock())  # these two would outlast the test
    monkeypatch.setattr(voice_agent, "sys", mock.Mock())
    # Whisper takes its time by the wall's clock, which a busy machine does not slow.
    monkeypatch.setattr("hopline.adapters.pipecat.barge_in._WORDS_SECONDS", 120)
    model, rooms, progress = parts.LocalModel(), [], Progress()
    hopline.load("captions", model="openai/whisper-tiny").check(RATE)  # the last download
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it called out"))
    monkeypatch.setattr(voice_agent, "LocalTransport", lambda x: rooms.append(Room(x)) or rooms[0])
    history = LLMContext([{"role": "system", "content": voice_agent.RULES}])

    async def converse():
        worker = voice_agent.agent(
            parts.HoplineLLMService(model), history, ready := asyncio.Event()
        )
        worker.add_observer(progress)
        (room,) = rooms
        async with running(worker):
            await ready.wait()
            room.is_keeping_up = lambda: room.seconds - progress.seconds < 0.1
            await room.say(first)
            await until(lambda: room.is_sounding() and progress.has_replied)
            written = "".join(progress.written)
            await room.say(cough())
            await room.wait(0.4)
            await until(room.is_sounding)
            assert [x["role"] for x in history.messages] == ["system", "user"]
            asking = asyncio.create_task(room.say(second))
            await room.wait(0.7)
            assert not room.is_sounding()
            await asking
            await until(lambda: len(history.messages) >= 4)
            assert not room.is_sounding()
            await until(room.is_sounding)
            await room.wait(0.8)
        return written

    written = asyncio.run(converse())
    _, question, heard, interruption, _ = (message["content"] for message in history.messages)
    assert "moon" in question.lower() and "france" in interruption.lower()
    assert written.startswith(heard) and 0 < len(heard) < len(written)
