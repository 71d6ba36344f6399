"""A voice agent that runs wholly on this machine: python -m hopline.tools.voice_agent"""

import asyncio
import gc
import sys

# These come first: they name a missing package, and turn off ONNX Runtime's usage reports.
from hopline.adapters import pipecat as parts
from hopline.adapters.pipecat.local_audio import LocalTransport

# isort: split
import pyaudio
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker, ProcessorUnusablePolicy
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.transports.local.audio import LocalAudioTransportParams
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

RULES = "You are a helpful voice assistant. Answer in one or two short sentences."


def agent(llm: FrameProcessor, history: LLMContext, ready: asyncio.Event) -> PipelineWorker:
    """`llm` may be any of Pipecat's LLM services. `ready` is set once every model is loaded."""
    playback = parts.Playback()
    no_echo = parts.HoplineFilter("cancel-echo", echo_of=playback)
    transport = LocalTransport(
        LocalAudioTransportParams(
            audio_in_enabled=True,
            audio_in_filter=no_echo,
            audio_out_enabled=True,
            audio_out_mixer=playback,
            audio_out_10ms_chunks=2,
        )
    )
    ears = parts.HoplineSTTService("openai/whisper-tiny", "en", partials=0)
    no_noise = parts.HoplineFilter("denoise-fast")
    voice = parts.HoplineTTSService()
    # A false start only pauses the reply, so the detector can afford to be quick.
    detector = SileroVADAnalyzer(params=VADParams(start_secs=0.06, confidence=0.5, min_volume=0))
    turns = UserTurnStrategies(start=parts.BargeIn.start_strategies())
    params = LLMUserAggregatorParams(vad_analyzer=detector, user_turn_strategies=turns)
    user, assistant = LLMContextAggregatorPair(history, user_params=params)
    stages = [
        transport.input(),
        ears,  # Whisper makes more errors after a denoiser, so only the detectors come after it
        parts.FilterProcessor(no_noise),
        parts.BargeIn(playback, transport.output()),
        user,
        llm,
        voice,
        transport.output(),
        assistant,
    ]
    worker = PipelineWorker(
        Pipeline(stages),
        enable_rtvi=False,
        enable_turn_tracking=False,
        idle_timeout_secs=None,
        processor_unusable_policy=ProcessorUnusablePolicy.CANCEL,  # as when a device has gone
    )

    async def when_started(*_: object) -> None:
        await asyncio.gather(*(part.loaded() for part in (no_echo, ears, no_noise, voice)))
        # The speaker runs dry if the event loop waits long for a collection or for another thread.
        gc.freeze()
        sys.setswitchinterval(0.0005)
        print("Listening.", flush=True)
        ready.set()

    worker.add_event_handler("on_pipeline_started", when_started)
    return worker


def require_devices() -> None:
    audio = pyaudio.PyAudio()
    try:
        audio.get_default_input_device_info()
        audio.get_default_output_device_info()
    except OSError as error:
        sys.exit(f"{error}.\nConnect a microphone and a speaker, or start the sound server.")
    finally:
        audio.terminate()


async def main(model: parts.LocalModel) -> None:
    history = LLMContext([{"role": "system", "content": RULES}])
    runner = WorkerRunner()
    await runner.add_workers(agent(parts.HoplineLLMService(model), history, asyncio.Event()))
    await runner.run()


if __name__ == "__main__":
    require_devices()
    asyncio.run(main(parts.LocalModel("HuggingFaceTB/SmolLM2-135M-Instruct")))
