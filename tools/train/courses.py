"""Puts a training run together: the model to start from, its data and its stages."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError
from hopline.files import digest
from hopline.models import storage
from hopline.models.flow.model import FlowModel
from hopline.models.flow.tasks import TASKS, config_for
from hopline.models.header import shipped_models
from hopline.models.speech.codec import Codec, StoredCodecConfig
from hopline.models.speech.configs import HOP, KeywordConfig
from hopline.models.speech.detectors import KeywordSpotter, VoiceDetector
from hopline.models.video.denoiser import VideoDenoiser
from hopline.models.video.upscaler import Upscaler
from hopline.tools.train import corruptions, video_stages
from hopline.tools.train.codec_stages import codec_stages
from hopline.tools.train.corpus import audio_files, read_folder, video_files
from hopline.tools.train.detector_stages import keyword_stages, voice_stages
from hopline.tools.train.ears import RecordedPairs, RenderedPairs
from hopline.tools.train.flow_stages import Examples, FlowLosses, flow_stages
from hopline.tools.train.footage import Footage
from hopline.tools.train.mixer import Mixer
from hopline.tools.train.recipes import Recipe
from hopline.tools.train.trainer import Stage
from hopline.tools.train.voices import RATE, Voices
from hopline.tools.train.words import read_words, vocabulary


def _files_read(option: str, path: Path) -> list[Path]:
    if option == "sofa":
        files = [path]
    elif option == "video":
        files = video_files(path)
    elif option == "pairs":
        parts = ("mono", "binaural", "poses")
        files = sorted(file for part in parts for file in path.rglob(f"{part}.*"))
    else:
        files = [*audio_files(path), *([path / "index.tsv"] if option == "words" else [])]
    # Reading the data reports a file that is missing or locked.
    return [file for file in files if file.is_file() and os.access(file, os.R_OK)]


@dataclass(frozen=True)
class Data:
    speech: Path | None = None
    noise: Path | None = None
    rooms: Path | None = None
    sofa: Path | None = None
    pairs: Path | None = None
    video: Path | None = None
    words: Path | None = None

    def __getitem__(self, name: str) -> Path:
        path: Path = getattr(self, name)
        return path

    def files(self) -> dict[str, list[Path]]:
        """For each option that was given, the files that training reads."""
        return {name: _files_read(name, path) for name, path in vars(self).items() if path}

    def digests(self) -> dict[str, str]:
        """By option. A folder may move, but the names inside it set the order and the labels."""
        digests = {}
        for name, files in self.files().items():
            listing = [(path.relative_to(self[name]).as_posix(), digest(path)) for path in files]
            digests[f"--{name}"] = hashlib.sha256(repr(listing).encode()).hexdigest()
        return digests

    def require(self, task: str, recipe: Recipe) -> None:
        needs = ("pairs",) if task == "binaural" and self.pairs else recipe.needs
        takes = (*needs, *["rooms"] * (task == "dereverb"))
        wanted = " ".join(f"--{name} PATH" for name in needs)
        for name, path in vars(self).items():
            if (path is None and name in needs) or (path and name not in takes):
                problem = "does not use" if path else "needs"
                raise HoplineError(f"{task} {problem} --{name}.\nGive it:  {wanted}")


def task_of(model: Any) -> str:
    return str(model.config.task if isinstance(model, FlowModel) else model.kind)


def _new_codec(vocoder_name: str) -> Codec:
    vocoder = storage.load(shipped_models()[vocoder_name])
    codec = Codec(StoredCodecConfig(vocoder=vocoder.config))
    codec.vocoder.load_state_dict(vocoder.state_dict())
    return codec


def new_model(task: str, recipe: Recipe, data: Data, size: str, backbone: str) -> Any:
    if task not in TASKS:
        if (size, backbone) != ("small", "conv"):
            raise HoplineError(f"{task} has one size and backbone.\nRemove the option.")
        makers: dict[str, Callable[[], Any]] = {
            "upscale": Upscaler,
            "video-denoise": VideoDenoiser,
            "codec": lambda: _new_codec(recipe.starts_from or ""),
            "vad": VoiceDetector,
            "keywords": lambda: KeywordSpotter(
                KeywordConfig(vocabulary(read_words(data["words"])))
            ),
        }
        return makers[task]()
    config = config_for(task, size)
    if backbone != "conv":
        if size != "small" or TASKS[task].family != "restorer":
            raise HoplineError(f"this model has no {backbone} backbone.\nRemove --backbone.")
        config = replace(config, flow_backbone=backbone)
    model = storage.flow_model(config)
    if recipe.starts_from and size == "small":
        donor = storage.load(shipped_models()[recipe.starts_from])
        part = "predictor" if hasattr(donor, "predictor") else "flow"
        getattr(model, part).load_state_dict(getattr(donor, part).state_dict())
    return model


def _examples(task: str, data: Data, recipe: Recipe) -> Examples:
    length = recipe.frames * TASKS[task].hop
    if data.pairs:
        return RecordedPairs(data.pairs, length)
    speech = read_folder(data["speech"], RATE)
    if data.sofa:
        return RenderedPairs(speech, data.sofa, length)
    if data.noise:
        return Mixer(speech, read_folder(data.noise, RATE), length)
    if task == "dereverb":
        rooms = corruptions.split_rooms(read_folder(data.rooms, RATE))[0] if data.rooms else []
        return corruptions.Rooms(speech, rooms, length)
    kinds = {"postfilter": corruptions.Codec, "widen": corruptions.NarrowBand}
    return kinds.get(task, Voices)(speech, length)


def flow_losses(model: FlowModel, data: Data, recipe: Recipe) -> FlowLosses:
    return FlowLosses(model, _examples(model.config.task, data, recipe), recipe.batch)


def stages_for(model: Any, data: Data, recipe: Recipe) -> list[Stage]:
    if isinstance(model, Upscaler):
        return video_stages.upscale_stages(model, Footage(data["video"]), recipe)
    if isinstance(model, VideoDenoiser):
        return video_stages.denoise_stages(model, Footage(data["video"]), recipe)
    if isinstance(model, Codec):
        return codec_stages(
            model, Voices(read_folder(data["speech"], RATE), recipe.frames * HOP), recipe
        )
    if isinstance(model, VoiceDetector | KeywordSpotter):
        speech, noise = (read_folder(data[name], RATE) for name in ("speech", "noise"))
        if isinstance(model, VoiceDetector):
            return voice_stages(model, Mixer(speech, noise, recipe.frames * HOP), recipe)
        return keyword_stages(model, read_words(data["words"]), speech, noise, recipe)
    return flow_stages(flow_losses(model, data, recipe), recipe)
