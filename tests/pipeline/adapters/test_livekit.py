"""The frame processor, inside LiveKit's own `AudioStream`."""

import asyncio
import threading

import numpy as np
import pytest

import hopline
from hopline.adapters.sound import pcm_of, samples_of

from support.async_streams import Moody, graph_of
from support.graphs import noise

rtc = pytest.importorskip("livekit.rtc")

from hopline.adapters.livekit import HoplineFrameProcessor  # noqa: E402


def frame_of(samples, rate):
    return rtc.AudioFrame(pcm_of(samples), rate, *samples.shape)


def assert_is_the_file_run(graph, given, made, rate, delay):
    """To within the rounding to 16 bits."""
    x, y = (np.hstack([samples_of(f.data, f.num_channels) for f in fs]) for fs in (given, made))
    expected = np.pad(graph.process(x, rate), ((0, 0), (delay, 0)))[:, : x.shape[1]]
    assert abs(expected).max() > 0.001 and abs(y - expected).max() < 1.1 / 32768


def test_a_track_comes_through_livekit_as_the_file_run_and_the_stream_is_closed_with_it():
    async def call():
        processor, given = await HoplineFrameProcessor.open("denoise", 16000, strength=0.5), []
        process = processor._process
        processor._process = lambda frame: given.append(frame) or process(frame)
        source = rtc.AudioSource(16000, 1)
        track = rtc.LocalAudioTrack.create_audio_track("microphone", source)
        stream = rtc.AudioStream(track, sample_rate=16000, noise_cancellation=processor)
        await source.capture_frame(frame_of(noise(1, 8000), 16000))
        made = [(await anext(stream)).frame for _ in range(40)]
        await stream.aclose()
        await source.aclose()
        assert processor._stream.feed.status == "closed"
        return given[:40], made, processor.delay

    given, made, delay = asyncio.run(asyncio.wait_for(call(), 120))
    assert_is_the_file_run(hopline.load("denoise", strength=0.5), given, made, 16000, delay)


def test_stereo_frames_of_any_size_keep_their_size_and_other_formats_are_refused():
    graph = graph_of(Moody)
    processor = asyncio.run(HoplineFrameProcessor.open(graph, 48000, 2))
    given = [frame_of(noise(2, size, seed=size), 48000) for size in (480, 1, 2400, 441)]
    made = [processor._process(frame) for frame in given]
    assert [frame.samples_per_channel for frame in made] == [480, 1, 2400, 441]
    assert_is_the_file_run(graph, given, made, 48000, processor.delay)
    with pytest.raises(hopline.HoplineError, match="rate=24000, channels=1"):
        processor._process(frame_of(noise(1, 240), 24000))
    processor._close()


def test_an_opening_that_is_cancelled_leaves_no_node_open():
    class Late(hopline.HostNode):
        has_begun, may_go_on, is_closed = (threading.Event() for _ in range(3))

        def open(self, inputs):
            Late.has_begun.set()
            assert Late.may_go_on.wait(60)

        def close(self):
            Late.is_closed.set()

    async def call():
        opening = asyncio.create_task(HoplineFrameProcessor.open(graph_of(Late)))
        assert await asyncio.to_thread(Late.has_begun.wait, 60)
        opening.cancel()
        await asyncio.wait([opening])
        Late.may_go_on.set()
        assert await asyncio.to_thread(Late.is_closed.wait, 60)

    asyncio.run(call())


@pytest.mark.parametrize(
    ("graph", "says"), [("vad", "output of sound"), ("cancel-echo", "one input")]
)
def test_a_graph_that_is_no_filter_is_refused(graph, says):
    with pytest.raises(hopline.HoplineError, match=says):
        asyncio.run(HoplineFrameProcessor.open(graph))


def test_switched_on_again_it_does_not_play_what_it_heard_before():
    processor = asyncio.run(HoplineFrameProcessor.open("denoise", 16000, strength=0))
    processor._process(frame_of(noise(1, 1600), 16000))
    processor.enabled = False
    processor.enabled = True
    x = noise(1, 1600, seed=1)
    made = [processor._process(frame_of(part, 16000)) for part in np.split(x, 10, 1)]
    y = np.hstack([samples_of(frame.data, 1) for frame in made])
    assert not y[:, : processor.delay].any()
    assert abs(y[:, processor.delay :] - x[:, : -processor.delay]).mean() < 0.1 * abs(x).mean()
    processor._close()
