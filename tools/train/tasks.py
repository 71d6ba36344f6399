"""What `hopline train` can train. A task is a row of `TASKS`: a model, its stages and a recipe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hopline.errors import HoplineError
from hopline.models import storage
from hopline.models.echo.canceller import EchoCanceller
from hopline.models.echo.config import SuppressorConfig
from hopline.models.flow.model import FlowModel
from hopline.models.flow.tasks import FlowConfig, config_for, full_size
from hopline.models.header import shipped_models
from hopline.models.speech.codec import Codec, StoredCodecConfig
from hopline.models.speech.configs import KeywordConfig
from hopline.models.speech.detectors import KeywordSpotter, VoiceDetector
from hopline.models.video.denoiser.model import VideoDenoiser
from hopline.models.video.unet_denoiser import UNetDenoiser
from hopline.models.video.upscaler import Upscaler
from hopline.tools.train import corruptions, flow_stages, video_stages
from hopline.tools.train.codec_stages import codec_stages
from hopline.tools.train.data import Data
from hopline.tools.train.detector_stages import keyword_stages, voice_stages
from hopline.tools.train.ears import binaural_pairs
from hopline.tools.train.echo_stages import echo_stages
from hopline.tools.train.flow_stages import Examples, FlowLosses
from hopline.tools.train.losses import Weights
from hopline.tools.train.mixer import Mixer
from hopline.tools.train.recipes import Pace, Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.video_denoiser_stages import video_denoiser_stages
from hopline.tools.train.voices import Voices
from hopline.tools.train.words import read_words, vocabulary
from hopline.tools.train.world import World


@dataclass(frozen=True)
class Task:
    """A task outside the flow family, which brings its own model and stages."""

    make_model: Callable[[Data], Any]
    stages: Callable[[Any, Data, Recipe], list[Stage]]
    recipe: Recipe

    def new_model(self, data: Data, size: str, backbone: str) -> Any:
        if (size, backbone) != ("small", "conv"):
            raise HoplineError("this model has one size and backbone.\nRemove the option.")
        return self.make_model(data)


@dataclass(frozen=True)
class FlowTask:
    """A task of the flow family: a way to damage sound, and what counts as an error."""

    config: FlowConfig
    examples: Callable[[Data, int], Examples]
    """Takes the data, and a clip's length in samples."""
    weights: Weights
    recipe: Recipe
    starts_from: str | None = None
    """A shipped model whose predictor it takes over, or its flow network if it has none."""
    first_weights: Weights | None = None
    """For the predictor's first stage, where they differ."""

    def new_model(self, data: Data, size: str, backbone: str) -> FlowModel:
        config = self.config if size == "small" else full_size(self.config)
        if backbone != "conv":
            if size != "small" or config.family != "restorer":
                raise HoplineError(f"this model has no {backbone} backbone.\nRemove --backbone.")
            config = replace(config, flow_backbone=backbone)
        model = storage.flow_model(config)
        if self.starts_from and size == "small":
            donor = storage.load(shipped_models()[self.starts_from])
            part = "predictor" if hasattr(donor, "predictor") else "flow"
            # Layers that the donor lacks start out by adding nothing.
            getattr(model, part).load_state_dict(getattr(donor, part).state_dict(), strict=False)
        return model

    def losses(self, model: FlowModel, data: Data, recipe: Recipe) -> FlowLosses:
        examples = self.examples(data, recipe.frames * model.config.without_top_band().hop)
        return FlowLosses(model, examples, recipe.batch, self.weights)

    def stages(self, model: FlowModel, data: Data, recipe: Recipe) -> list[Stage]:
        losses = self.losses(model, data, recipe)
        return flow_stages.stages(losses, self.first_weights or self.weights, data, recipe)


def _clean_voices(data: Data, length: int) -> Examples:
    return Voices(data.recordings("speech"), length)


def _in_noise(data: Data, length: int) -> Examples:
    return Mixer(data.recordings("speech"), data.recordings("noise"), length)


def _in_the_world(data: Data, length: int) -> Examples:
    return World(data.recordings("speech"), data.recordings("noise"), data.rooms(), length)


def _in_rooms(data: Data, length: int) -> Examples:
    return corruptions.Rooms(data.recordings("speech"), data.rooms(), length)


def _through_a_codec(data: Data, length: int) -> Examples:
    return corruptions.Codec(data.recordings("speech"), length)


def _narrow_band(data: Data, length: int) -> Examples:
    return corruptions.NarrowBand(data.recordings("speech"), length)


def _new_codec(_: Data) -> Codec:
    vocoder = storage.load(shipped_models()["vocode"])
    codec = Codec(StoredCodecConfig(vocoder=vocoder.config))
    codec.vocoder.load_state_dict(vocoder.state_dict())
    return codec


def _new_spotter(data: Data) -> KeywordSpotter:
    return KeywordSpotter(KeywordConfig(vocabulary(data.load(read_words, "words"))))


def _paces(**stages: tuple[int, float]) -> dict[str, Pace]:
    return {name: Pace(*pace) for name, pace in stages.items()}


_SPEECH, _SPEECH_AND_NOISE = ("speech",), ("speech", "noise")
_CLEANING = Weights(magnitude=7, complex=3, snr=0.008, envelope=0.3)
_WITHOUT_PHASE = Weights(magnitude=7, short=3, envelope=0.3, audible=0.3)
_KEEPING_SPEECH = Weights(magnitude=6, lost=2, complex=3, snr=0.008, envelope=0.3, audible=0.2)

TASKS: dict[str, Task | FlowTask] = {
    "denoise": FlowTask(
        config_for("denoise"),
        _in_the_world,
        replace(
            _KEEPING_SPEECH,
            magnitude=5,
            lost=4,
            snr=0.012,
            envelope=1.2,
            audible=0.3,
            top_octave=0.006,
        ),
        Recipe(
            _SPEECH_AND_NOISE,
            _paces(
                predictor=(7000, 2e-3), polish=(840, 4e-4), flow=(100, 2e-3), top_band=(4900, 6e-3)
            ),
            frames=192,
            may_use=("rooms",),
        ),
        starts_from="denoise-16k",
        first_weights=_KEEPING_SPEECH,
    ),
    "denoise-16k": FlowTask(
        config_for("denoise-16k"),
        _in_noise,
        replace(_CLEANING, audible=0.2),
        Recipe(
            _SPEECH_AND_NOISE,
            _paces(predictor=(10000, 5e-3), polish=(2400, 1.2e-3), flow=(2000, 4e-3)),
        ),
        first_weights=_CLEANING,
    ),
    "denoise-fast": FlowTask(
        config_for("denoise-fast"),
        _in_noise,
        replace(_KEEPING_SPEECH, lost=3, octaves=0.017, top_octave=0.003),
        Recipe(
            _SPEECH_AND_NOISE,
            _paces(predictor=(100, 1.5e-3), polish=(900, 1e-3), flow=(150, 2e-3)),
            batch=3,
            frames=384,
        ),
        starts_from="denoise-16k",
    ),
    "dereverb": FlowTask(
        config_for("dereverb"),
        _in_rooms,
        Weights(magnitude=4, envelope=1.5, adapted=0.8, octaves=0.22, top_octave=0.02),
        Recipe(
            _SPEECH,
            _paces(predictor=(2900, 2e-3), polish=(900, 1.5e-3), flow=(40, 3e-3)),
            may_use=("rooms",),
        ),
        starts_from="denoise-16k",
        first_weights=Weights(
            magnitude=8, envelope=1.5, audible=0.2, octaves=0.13, top_octave=0.02
        ),
    ),
    "postfilter": FlowTask(
        config_for("postfilter"),
        _through_a_codec,
        Weights(magnitude=3, envelope=0.6, adapted=0.9, octaves=0.15, top_octave=0.004),
        Recipe(_SPEECH, _paces(predictor=(900, 2.5e-3), polish=(1200, 2e-3), flow=(60, 3e-3))),
        starts_from="denoise-16k",
        first_weights=Weights(
            magnitude=6, envelope=0.8, audible=0.2, octaves=0.26, top_octave=0.04
        ),
    ),
    "widen": FlowTask(
        config_for("widen"),
        _narrow_band,
        Weights(magnitude=3, upper_log=0.1),
        Recipe(
            _SPEECH,
            _paces(predictor=(500, 3e-3), polish=(0, 2e-3), flow=(150, 4e-3)),
            batch=8,
            frames=64,
        ),
        starts_from="denoise-16k",
    ),
    "rephase": FlowTask(
        config_for("rephase"),
        _clean_voices,
        _WITHOUT_PHASE,
        Recipe(_SPEECH, _paces(flow=(3000, 8e-3), polish=(900, 2e-3)), batch=8, frames=32),
    ),
    "vocode": FlowTask(
        config_for("vocode"),
        _clean_voices,
        _WITHOUT_PHASE,
        Recipe(_SPEECH, _paces(flow=(600, 8e-3), polish=(900, 2e-3)), batch=8, frames=32),
        starts_from="rephase",
    ),
    "binaural": FlowTask(
        config_for("binaural"),
        binaural_pairs,
        Weights(magnitude=6, complex=3, level=0.4),
        Recipe(
            ("speech", "sofa"),
            _paces(predictor=(2500, 5e-3), flow=(400, 4e-3), polish=(300, 3e-3)),
            batch=12,
            frames=32,
            may_use=("pairs",),
        ),
    ),
    "codec": Task(
        _new_codec,
        codec_stages,
        Recipe(_SPEECH, _paces(predictor=(3000, 2e-3)), batch=16, frames=48),
    ),
    "cancel-echo": Task(
        lambda _: EchoCanceller(SuppressorConfig()),
        echo_stages,
        Recipe(
            _SPEECH_AND_NOISE,
            _paces(suppressor=(2600, 6e-3)),
            batch=32,
            frames=96,
            may_use=("rooms",),
        ),
    ),
    "vad": Task(
        lambda _: VoiceDetector(),
        voice_stages,
        Recipe(_SPEECH_AND_NOISE, _paces(predictor=(1000, 1e-2)), batch=6, frames=192),
    ),
    "keywords": Task(
        _new_spotter,
        keyword_stages,
        Recipe(("words", *_SPEECH_AND_NOISE), _paces(predictor=(2000, 1e-2)), batch=64),
    ),
    "upscale": Task(
        lambda _: Upscaler(),
        video_stages.upscale_stages,
        Recipe(("video",), _paces(flow=(5000, 6e-3)), frames=4),
    ),
    "video-denoise": Task(
        lambda _: VideoDenoiser(),
        video_denoiser_stages,
        Recipe(
            ("video",), _paces(predictor=(14000, 6e-3), polish=(2000, 1e-3)), batch=16, frames=32
        ),
    ),
    "video-denoise-unet": Task(
        lambda _: UNetDenoiser(),
        video_stages.unet_denoiser_stages,
        Recipe(("video",), _paces(predictor=(4000, 6e-3)), frames=6),
    ),
}


def graph_of(model: Any) -> str:
    """The shipped graph that runs `model`."""
    return str(model.config.task if isinstance(model, FlowModel) else model.kind)


def task_of(model: Any) -> str:
    """The task that trains `model` further."""
    if isinstance(model, UNetDenoiser):
        return "video-denoise-unet"
    graph = graph_of(model)
    return "denoise-16k" if graph == "denoise" and not model.config.top_bands else graph
