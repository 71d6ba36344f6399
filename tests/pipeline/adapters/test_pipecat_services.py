"""Listening, answering and speaking, inside Pipecat's own pipelines and transports."""

import asyncio
import itertools
from unittest import mock

import numpy as np
import pytest

from support.echo_room import Room, running, until

# isort: split
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.tests.utils import SleepFrame, run_test
from pipecat.transports.base_transport import TransportParams

import hopline
from hopline.adapters import pipecat as parts
from hopline.adapters.pipecat import pools
from hopline.adapters.pipecat.speech_to_text import NoWordsFrame
from hopline.adapters.sound import pcm_of, samples_of
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.voices import write_voice

ROUNDING = 1.1 / 32768


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    write_voice(path := tmp_path_factory.mktemp("voice") / "tiny.onnx")
    return str(path)


def test_a_sound_pauses_a_reply_and_words_end_it_so_that_the_history_has_what_was_heard(voice):
    text = " ".join(["One two three four five six seven eight nine ten eleven twelve"] * 3) + "."
    whole = hopline.load("speak", voice=voice).process(text, 16000)
    words = [word for phrase in whole["words"] for word in phrase.words]
    speech = samples_of(pcm_of(whole["speech"]), 1)[0]
    playback, history = parts.Playback(), LLMContext()
    params = {"audio_in_enabled": True, "audio_out_enabled": True, "audio_out_10ms_chunks": 1}
    room = Room(TransportParams(**params, audio_out_mixer=playback), echo=0, pause=0.004)

    def chunks_of_speech():
        return [chunk for chunk in room.played if chunk.any()]

    async def call():
        barge_in, tts = parts.BargeIn(playback, room.output()), parts.HoplineTTSService(voice)
        stages = [room.input(), barge_in, tts, room.output(), LLMAssistantAggregator(history)]
        rates = PipelineParams(audio_out_sample_rate=16000)
        worker = PipelineWorker(Pipeline(stages), params=rates, enable_rtvi=False)

        async def pause_after(chunks):
            await until(lambda: len(chunks_of_speech()) >= chunks)
            await worker.queue_frame(frames.VADUserStartedSpeakingFrame())
            await room.wait(0.3)
            assert not room.is_sounding()
            return len(chunks_of_speech())

        async with running(worker):
            reply = frames.LLMFullResponseStartFrame(), frames.LLMTextFrame(text)
            await worker.queue_frames([*reply, frames.LLMFullResponseEndFrame()])
            count = await pause_after(20)
            await worker.queue_frames([frames.VADUserStoppedSpeakingFrame(), NoWordsFrame()])
            count = await pause_after(count + 20)
            await worker.queue_frames(
                [frames.VADUserStoppedSpeakingFrame(), frames.TranscriptionFrame("Stop.", "", "")]
            )
            await until(lambda: history.messages)
            await room.wait(0.3)
            assert len(chunks_of_speech()) == count

    asyncio.run(call())
    played = np.concatenate(chunks_of_speech())
    differs = abs(played - speech[: len(played)]).reshape(-1, 160).max(1) > ROUNDING
    assert differs.sum() == 3  # the chunks that fade out, in, and out again
    seconds, (message,) = len(played) / 16000, history.messages
    kept = message["content"].split()
    middles = np.array([(word.start + word.end) / 2 for word in words])
    assert kept == text.split()[: len(kept)] and 0 < len(kept) < len(words)
    assert (middles < seconds - 0.011).sum() <= len(kept) <= (middles < seconds + 0.021).sum()


@pytest.mark.long
@pytest.mark.parametrize("has_detector", [False, True])
def test_speech_becomes_text_and_with_a_detector_only_what_that_marks(has_detector):
    speech = read_mono(CLIP, 16000)
    graph = hopline.load("captions", model="openai/whisper-tiny", language="en")
    expected = " ".join(event.text for event in graph.process(speech, 16000)).lower().split()

    def sound(x):
        return [frames.InputAudioRawFrame(pcm_of(y), 16000, 1) for y in np.array_split(x, 50)]

    sent = sound(speech)
    if has_detector:
        start, stop = frames.VADUserStartedSpeakingFrame, frames.VADUserStoppedSpeakingFrame
        unmarked = sound(np.pad(speech, (0, 16000)))
        sent = [start(), *sound(np.zeros(8000)), stop(), *unmarked, start(), *sent, stop()]
    stt = parts.HoplineSTTService("openai/whisper-tiny", "en", partials=0)
    down, _ = asyncio.run(run_test(stt, frames_to_send=[*sent, SleepFrame()], start_timeout=60))
    texts = [frame for frame in down if isinstance(frame, frames.TranscriptionFrame)]
    words = " ".join(frame.text for frame in texts).lower().split()
    assert abs(len(words) - len(expected)) <= 2 and len(set(words) ^ set(expected)) <= 6
    assert texts[-1].finalized
    assert sum(isinstance(frame, NoWordsFrame) for frame in down) == has_detector


def test_a_recogniser_that_fails_in_any_way_reports_it_and_still_stops(monkeypatch):
    monkeypatch.setattr(pools.Seat, "set_up", mock.AsyncMock())
    monkeypatch.setattr(pools, "_opened", mock.AsyncMock(side_effect=OSError("the disk is full")))
    start, stop = frames.VADUserStartedSpeakingFrame, frames.VADUserStoppedSpeakingFrame
    sent = [start(), stop(), start(), stop(), SleepFrame()]
    call = run_test(parts.HoplineSTTService(), frames_to_send=sent, start_timeout=60)
    _, up = asyncio.run(asyncio.wait_for(call, 120))
    errors = [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)]
    assert errors == ["the disk is full"] * 2


class MuteModel:
    """Stands for a `LocalModel`. Each character is a token, and it keeps what it is asked."""

    max_context = 100

    def __init__(self):
        self.generate = mock.Mock(**{"copy.return_value.side_effect": lambda *_: iter(())})
        self.messages = None

    def prompt(self, messages):
        self.messages = list(messages)
        return [ord(letter) for message in messages for letter in message["content"]]


def last_prompt(*histories):
    """The messages that the model reads for the last of these, once it has answered each."""
    model, sent = MuteModel(), [frames.LLMContextFrame(LLMContext(each)) for each in histories]
    reply = [frames.LLMFullResponseStartFrame, frames.LLMFullResponseEndFrame]
    service, expected = parts.HoplineLLMService(model, max_new=10), reply * len(sent)
    asyncio.run(
        run_test(service, frames_to_send=sent, expected_down_frames=expected, start_timeout=60)
    )
    return model.messages


def conversation(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in texts]


def test_the_oldest_turns_are_forgotten_but_none_of_a_history_that_replaces_them():
    long = conversation("a" * 50, "b" * 50, "c")
    assert last_prompt(long) == long[2:]
    assert last_prompt(long, summary := conversation("d", "e", "f")) == summary


def test_a_developers_message_in_parts_is_read_as_the_users_text():
    content = [{"type": "text", "text": "Say"}, {"type": "text", "text": "hello."}]
    assert last_prompt([{"role": "developer", "content": content}]) == conversation("Say hello.")


def test_a_reply_that_fails_in_any_way_still_ends():
    assert last_prompt([{"content": "It has no role."}]) is None
