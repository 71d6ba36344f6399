"""A Pipecat transport whose microphone hears its speaker, and whatever a test says."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

pytest.importorskip("pipecat")

from pipecat.frames.frames import InputAudioRawFrame
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.workers.runner import WorkerRunner
from scipy.signal import resample_poly

from hopline.adapters.sound import pcm_of, samples_of

RATE = 16000


class _Microphone(BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)


class _Speaker(BaseOutputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        await self.room.play(samples_of(frame.audio, 1)[0], frame.sample_rate)
        return True


class Room:
    """Its clock is the speaker's, which a `Playback` keeps running. That clock waits for the
    pipeline, so a busy machine makes a test slower, and changes nothing that is heard.
    """

    def __init__(self, params, echo=0.3, pause=None):
        params.audio_out_write_timeout_secs = 600  # the speaker waits out a first compilation too
        self._microphone, self._speaker = _Microphone(params), _Speaker(params)
        self._speaker.room, self._echo, self._pause = self, echo, pause
        self.played, self._to_say = [], np.zeros(0, "f")
        self.is_keeping_up = lambda: True
        self.seconds = 0

    def input(self):
        return self._microphone

    def output(self):
        return self._speaker

    async def play(self, chunk, rate):
        began, count = time.monotonic(), len(chunk) * RATE // rate
        self.played.append(chunk)
        recent = np.concatenate([0 * chunk] * 8 + self.played[-8:])[-8 * len(chunk) :]
        echo = resample_poly(recent, RATE, rate)[count : 2 * count]  # six chunks late
        said, self._to_say = self._to_say[:count], self._to_say[count:]
        heard = self._echo * echo + np.pad(said, (0, count - len(said)))
        await self._microphone.push_audio_frame(InputAudioRawFrame(pcm_of(heard), RATE, 1))
        await self._microphone._audio_in_queue.join()
        while not self.is_keeping_up():
            await asyncio.sleep(0.002)
        self.seconds += count / RATE
        real_time = count / RATE - (time.monotonic() - began)
        await asyncio.sleep(real_time if self._pause is None else self._pause)

    async def say(self, samples):
        self._to_say = samples
        await until(lambda: not len(self._to_say))

    async def wait(self, seconds):
        end = self.seconds + seconds
        await until(lambda: self.seconds >= end)

    def is_sounding(self, chunks=5):
        return any(abs(chunk).max() > 0.01 for chunk in self.played[-chunks:])


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def running(worker):
    """Fails if the pipeline reports an error."""
    errors, started = [], asyncio.Event()
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame.error))
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    await (runner := WorkerRunner(handle_sigint=False)).add_workers(worker)
    task = asyncio.create_task(runner.run())
    try:
        await started.wait()
        yield
    finally:
        await runner.cancel()
        await task
        assert not errors, errors
