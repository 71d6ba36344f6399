"""The filter and its echo reference, inside Pipecat's own pipelines and transports."""

import asyncio
import itertools
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from torch import nn

from support.echo_room import Room, running, until

# isort: split
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.frame_processor import FrameDirection
from pipecat.transports.base_transport import TransportParams

import hopline
from hopline.adapters import pipecat as parts
from hopline.adapters.pipecat import pools
from hopline.adapters.sound import as_filter, pcm_of, samples_of
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.async_streams import FAIL, Moody, graph_of, run
from support.graphs import decibels, graph_file, noise
from support.streams import random_cuts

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


def test_a_graph_that_is_brought_back_to_the_calls_rate_keeps_its_hop():
    build = hopline.GraphBuilder(hop="10ms")
    build.add("audio_out", build.add("resample", build.add("audio_in"), rate=16000))
    assert as_filter(build.build(), 8000, 1).definition.hop == Fraction(1, 100)


def test_a_setting_may_come_while_the_first_sound_opens_the_stream(tmp_path):
    x = pcm_of(np.full(800, 0.5))

    async def call():
        await (audio_filter := parts.HoplineFilter(graph_file(tmp_path, "a: {type: gain}"))).start(
            8000
        )
        setting = frames.FilterUpdateSettingsFrame({"a.db": -20})
        first, _ = await asyncio.gather(audio_filter.filter(x), audio_filter.process_frame(setting))
        second = await audio_filter.filter(x)
        await audio_filter.stop()
        with pytest.raises(hopline.HoplineError, match="not started"):
            await audio_filter.filter(x)
        return first, second

    first, second = run(call())
    assert first == x and second[-200:] == pcm_of(np.full(100, 0.05)) and not pools._pools


def test_calls_whose_modules_only_print_alike_share_no_pool(tmp_path):
    path = graph_file(tmp_path, "net: {type: torch, module: $net}", head="params: {net: null}\n")

    async def heard_through(slope):
        await (audio_filter := parts.HoplineFilter(path, net=nn.PReLU(init=slope))).start(8000)
        made = await audio_filter.filter(pcm_of(np.array([-0.5])))
        await audio_filter.stop()
        return samples_of(made, 1).item()

    async def calls():
        return await asyncio.gather(heard_through(0.5), heard_through(0.25))

    assert run(calls()) == [-0.25, -0.125]


def test_a_processor_keeps_what_a_frame_says_of_itself_and_takes_the_filters_frames():
    def sound():
        frame = frames.InputAudioRawFrame(pcm_of(np.array([0.5])), 16000, 1)
        frame.transport_source, frame.metadata["speaker"] = "microphone", "Ada"
        return frame

    async def passed_on(processor, frame):
        with mock.patch.object(processor, "push_frame") as push_frame:
            await processor.process_frame(frame, FrameDirection.DOWNSTREAM)
        return [call.args[0] for call in push_frame.call_args_list]

    async def call():
        await (audio_filter := parts.HoplineFilter(graph_of(Moody))).start(16000)
        processor, given = parts.FilterProcessor(audio_filter), sound()
        (halved,) = await passed_on(processor, given)
        assert halved.audio == pcm_of(np.array([0.25])) and given.audio == sound().audio
        assert (halved.transport_source, halved.metadata) == ("microphone", {"speaker": "Ada"})
        await passed_on(processor, frames.FilterEnableFrame(False))
        assert [frame.audio for frame in await passed_on(processor, given)] == [given.audio]
        await audio_filter.stop()

    run(call())


def test_what_is_played_while_the_filter_is_off_does_not_pile_up_for_the_canceller():
    async def call():
        await (playback := parts.Playback()).start(1000)
        await (audio_filter := parts.HoplineFilter("cancel-echo", echo_of=playback)).start(8000)
        await audio_filter.process_frame(frames.FilterEnableFrame(False))
        await playback.mix(pcm_of(np.full(10, 0.5)))
        await audio_filter.filter(pcm_of(np.zeros(80)))
        await playback.mix(pcm_of(np.full(10, 0.25)))
        return await playback.take(Fraction(1, 100))

    assert (run(call()) == 0.25).all()


def test_the_reference_keeps_step_through_jitter_and_catches_up_after_lost_packets():
    async def call():
        await (playback := parts.Playback()).start(1000)
        ramp = iter(np.arange(1, 9001, dtype=np.int16).reshape(-1, 10))

        async def exchange(chunks_played, chunks_heard):
            for _ in range(chunks_played):
                await playback.mix(next(ramp).tobytes())
            taken = [await playback.take(Fraction(1, 100)) for _ in range(chunks_heard)]
            return np.hstack(taken)[0]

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
