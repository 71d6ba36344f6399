"""Finds a Piper voice's two files, and reads the one that describes it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from hopline import files
from hopline.errors import HoplineError, suggest
from hopline.models import hub

REPOSITORY = "rhasspy/piper-voices"
START, GAP, END = "^", "_", "$"
"""The symbols that a voice expects before a phrase, after each phoneme, and after the phrase."""
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
_MOST_CONFIG_BYTES = 2**22
_Scale = Annotated[float, Field(ge=0, le=10)]


class VoiceConfig(BaseModel):
    """What Hopline uses of a voice's .onnx.json file. Older voices lack some fields."""

    model_config = ConfigDict(frozen=True)

    rate: int = Field(validation_alias=AliasPath("audio", "sample_rate"), ge=8000, le=192000)
    # It becomes an argument of espeak-ng, so it must not look like an option or lead to a file.
    language: str = Field(
        "en-us", validation_alias=AliasPath("espeak", "voice"), pattern=r"^\w[\w-]*(/[\w-]+)?$"
    )
    noise_scale: _Scale = Field(0.667, validation_alias=AliasPath("inference", "noise_scale"))
    noise_w: _Scale = Field(0.8, validation_alias=AliasPath("inference", "noise_w"))
    length_scale: _Scale = Field(1, validation_alias=AliasPath("inference", "length_scale"))
    phoneme_type: Literal["espeak", "text"] = "espeak"
    phoneme_map: dict[str, list[str]] = {}
    phoneme_id_map: dict[str, list[int]]
    num_speakers: int = 1
    speaker_id_map: dict[str, int] = {}

    def speaker_number(self, speaker: int | str) -> int:
        """Some voices have numbers for names. An int is a name only if it is too high a number."""
        names, count = self.speaker_id_map, max(self.num_speakers, 1)
        if isinstance(speaker, int) and 0 <= speaker < count:
            return speaker
        if str(speaker) in names:
            return names[str(speaker)]
        fix = f"Give a number from 0 to {count - 1}." if count > 1 else "It has one: leave it out."
        if names and isinstance(speaker, str):
            fix = suggest(speaker, names)
        raise HoplineError(f"its voice has no speaker {speaker!r}.\n{fix}")


def is_voice_name(voice: str) -> bool:
    """As in `en_US-ljspeech-medium`: a language, a speaker or a data set, and a quality."""
    return bool(_NAME.fullmatch(voice))


def _path_in_repository(name: str) -> str:
    parts = _NAME.fullmatch(name)
    assert parts
    locale, language, speaker, quality = parts.groups()
    return f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"


def model_file(voice: str) -> Path:
    """`voice` is a published name, or the absolute path of an .onnx file or of its folder."""
    if is_voice_name(voice):
        path = _path_in_repository(voice)
        card = f"https://huggingface.co/{REPOSITORY}/blob/main/{path.rpartition('/')[0]}/MODEL_CARD"
        return hub.fetch_file(REPOSITORY, path, f"Each voice has its own licence: see {card}")
    if not Path(voice).is_dir():
        return Path(voice)
    models = sorted(Path(voice).glob("*.onnx"))
    if len(models) != 1:
        names = ", ".join(each.name for each in models[:5]) or "no .onnx file"
        raise HoplineError(f"{voice} holds {names}.\nGive the path of one voice's .onnx file.")
    return models[0]


def _config_file(voice: str) -> Path:
    if is_voice_name(voice):
        return hub.fetch_file(REPOSITORY, f"{_path_in_repository(voice)}.json")
    model = model_file(voice)
    published = model.with_name(f"{model.name}.json")
    # Training leaves the same content in config.json.
    for path in (published, model.with_suffix(".json"), model.with_name("config.json")):
        if path.is_file():
            return path
    raise HoplineError(f"there is no {published}.\nPut the voice's .onnx.json file beside it.")


def read_config(voice: str) -> VoiceConfig:
    path = _config_file(voice)
    fix = "Give the .onnx.json file that came with the voice."
    try:
        config = VoiceConfig.model_validate_json(files.read_text(path, _MOST_CONFIG_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise HoplineError(f"{path} is not a voice that Hopline knows. {problem}.\n{fix}") from None
    if missing := {START, GAP, END} - config.phoneme_id_map.keys():
        raise HoplineError(f"{path} has no number for {' or '.join(sorted(missing))}.\n{fix}")
    return config
