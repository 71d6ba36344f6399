"""The adapters, inside Pipecat's own pipelines and transports."""

import asyncio
import itertools
from fractions import Fraction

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

from support.async_streams import FAIL, Moody, graph_of, run
from support.graphs import decibels, noise
from support.streams import random_cuts
from support.voices import write_voice

pytestmark = pytest.mark.xdist_group("pipecat")
ROUNDING = 1.1 / 32768


def in_16_bits(x):
    return samples_of(pcm_of(x), 1)[0]


async def filtered(audio_filter, x, cuts):
    made = [await audio_filter.filter(pcm_of(x[a:b])) for a, b in itertools.pairwise(cuts)]
    return samples_of(b"".join(made), 1)[0]


def assert_begins(made, expected, most_missing):
    assert 0 <= len(expected) - len(made) <= most_missing and abs(made).max() > 0.001
    assert abs(made - expected[: len(made)]).max() < ROUNDING


@pytest.mark.parametrize("rate", [16000, pytest.param(44100, marks=pytest.mark.long)])
def test_calls_share_pools_and_each_gets_the_file_run_at_any_frame_size(rate):
    signals = [in_16_bits(noise(rate // 3, seed=seed)) for seed in range(18)]

    async def calls():
        filters = [parts.HoplineFilter() for _ in signals]
        await asyncio.gather(*(each.start(rate) for each in filters))
        assert [shared.calls for shared in pools._pools] == [16, 2]
        cuts = [random_cuts(rate // 3, seed) for seed in range(18)]
        made = await asyncio.gather(*map(filtered, filters, signals, cuts))
        await asyncio.gather(*(each.stop() for each in filters))
        assert not pools._pools
        return made

    graph = hopline.load("denoise")
    for x, made in list(zip(signals, run(calls(), 280), strict=True))[::4]:
        assert_begins(made, graph.process(x, rate), 0.048 * rate)


def test_a_transport_filters_its_frames_and_pipecats_frames_steer_the_filter():
    x, audio_filter = in_16_bits(noise(4800)), parts.HoplineFilter()
    room = Room(TransportParams(audio_in_enabled=True, audio_in_filter=audio_filter))
    heard = []

    async def call():
        worker = PipelineWorker(Pipeline([room.input()]), enable_rtvi=False)
        worker.set_reached_downstream_filter((frames.InputAudioRawFrame,))
        worker.add_event_handler("on_frame_reached_downstream", lambda _, f: heard.append(f.audio))
        async with running(worker):
            await until(lambda: room.input()._audio_task)
            for chunk in np.split(x, 15):
                await worker.queue_frame(frames.InputAudioRawFrame(pcm_of(chunk), 16000, 1))
            await until(lambda: len(b"".join(heard)) >= 2 * 4000)
            await room.input()._audio_in_queue.join()
            await audio_filter.process_frame(frames.FilterUpdateSettingsFrame({"bypass": True}))
            await audio_filter.process_frame(frames.FilterEnableFrame(False))
            assert await audio_filter.filter(b"as it is") == b"as it is"
            await audio_filter.process_frame(frames.FilterEnableFrame(True))
            return await filtered(audio_filter, x, [0, 4800])

    bypassed = asyncio.run(call())
    assert_begins(samples_of(b"".join(heard), 1)[0], hopline.load("denoise").process(x, 16000), 800)
    assert_begins(bypassed[1600:], x[1600:], 800)
    assert not pools._pools


def test_one_calls_failure_leaves_the_others_and_a_bad_graph_fails_at_the_start():
    async def calls():
        graph = graph_of(Moody)
        good, bad = parts.HoplineFilter(graph), parts.HoplineFilter(graph)
        await asyncio.gather(good.start(8000), bad.start(8000))
        with pytest.raises(hopline.RunError, match="out of cheese"):
            await bad.filter(pcm_of(np.array([FAIL])))
        assert await good.filter(pcm_of(np.array([0.5]))) == pcm_of(np.array([0.25]))
        with pytest.raises(hopline.HoplineError, match="Did you mean 'denoise'"):
            await (unknown := parts.HoplineFilter("denoize")).start(8000)
        await asyncio.gather(good.stop(), bad.stop(), unknown.stop())

    run(calls())


def test_a_graph_of_another_rate_comes_back_to_the_calls_and_keeps_its_parameters_names():
    build = hopline.GraphBuilder()
    level = build.add("gain", build.add("audio_in"), db=build.param("volume", 0))
    build.add("audio_out", build.add("resample", level, rate=16000))
    x = (0.3 * np.sin(np.arange(4000) / 5)).astype("f")

    async def call():
        await (audio_filter := parts.HoplineFilter(build.build())).start(8000)
        await audio_filter.process_frame(frames.FilterUpdateSettingsFrame({"volume": -20}))
        made = await filtered(audio_filter, x, [0, 4000])
        await audio_filter.stop()
        return made

    assert abs(run(call())[1000:3000] - x[1000:3000] / 10).max() < 1e-3


def test_the_reference_keeps_step_through_jitter_and_catches_up_after_lost_packets():
    async def call():
        await (playback := parts.Playback()).start(1000)
        ramp = iter(np.arange(1, 9999, dtype=np.int16).reshape(-1, 1)[:9000].reshape(-1, 10))

        async def exchange(chunks_played, chunks_heard):
            for _ in range(chunks_played):
                await playback.mix(next(ramp).tobytes())
            return np.hstack([await playback.take(Fraction(1, 100)) for _ in range(chunks_heard)])[
                0
            ]

        in_bursts = np.hstack([await exchange(20, 20) for _ in range(10)])
        assert np.array_equal(in_bursts * 32768, np.arange(1, 2001))
        await exchange(30, 1)
        last = [await exchange(1, 1) for _ in range(110)][-1]
        assert last[-1] * 32768 == 2000 + 300 + 1100

    run(call())


@pytest.mark.long
def test_the_echo_of_what_was_played_is_gone_from_the_first_sample_of_a_later_reply():
    playback, speech, heard = parts.Playback(), read_mono(CLIP, 24000), []
    audio_filter = parts.HoplineFilter("cancel-echo", echo_of=playback)
    params = {"audio_in_filter": audio_filter, "audio_out_mixer": playback}
    params |= {"audio_in_enabled": True, "audio_out_enabled": True}
    room = Room(TransportParams(**params, audio_out_10ms_chunks=2), pause=0)

    async def call():
        worker = PipelineWorker(Pipeline([room.input(), room.output()]), enable_rtvi=False)
        worker.set_reached_downstream_filter((frames.InputAudioRawFrame,))
        worker.add_event_handler("on_frame_reached_downstream", lambda _, f: heard.append(f.audio))
        async with running(worker):
            await worker.queue_frame(frames.TTSAudioRawFrame(pcm_of(speech), 24000, 1))
            await room.wait(3)
            await worker.queue_frame(frames.InterruptionFrame())  # most of it is never played
            await room.wait(1.013)
            heard.clear()
            first = len(room.played)
            await worker.queue_frame(frames.TTSAudioRawFrame(pcm_of(speech[48000:]), 24000, 1))
            await room.wait(2)
            return 0.3 * np.concatenate(room.played[first:])

    echo = asyncio.run(call())
    assert decibels(echo) > -45
    assert decibels(samples_of(b"".join(heard), 1)) < decibels(echo) - 30


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    write_voice(path := tmp_path_factory.mktemp("voice") / "tiny.onnx")
    return str(path)


def test_a_sound_pauses_a_reply_and_words_end_it_so_that_the_history_has_what_was_heard(voice):
    text = " ".join(["One two three four five six seven eight nine ten eleven twelve"] * 3) + "."
    whole = hopline.load("speak", voice=voice).process(text, 16000)
    words, speech = [word for x in whole["words"] for word in x.words], in_16_bits(whole["speech"])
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
