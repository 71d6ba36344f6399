"""Other people's models: from a folder, or by name from the Hugging Face Hub."""

from __future__ import annotations

import importlib.metadata
import json
import logging
import re
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError
from hopline.extras import require_extra

log = logging.getLogger("hopline")
_WEIGHTS, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADED = ["*.json", "*.txt", _WEIGHTS, "model-*.safetensors"]
# What a kind of model needs besides its weights. Of the names in a row, any one will do.
_OTHER_FILES = {
    "whisper": (
        ("generation_config.json",),
        ("preprocessor_config.json", "processor_config.json"),
        ("tokenizer.json", "vocab.json"),
        ("tokenizer.json", "merges.txt"),
    )
}
# A .hop file opens only with the weights that made it, so we stay at these commits.
PINNED_REVISIONS = {
    "facebook/encodec_24khz": "c1dbe2ae3f1de713481a3b3e7c47f357092ee040",
    "kyutai/mimi": "89091b3e466eb6a9d11e537bf26b144f194978f7",
}


def is_hub_name(model: str) -> bool:
    """`owner/name`, perhaps with `@revision`: a branch, a tag or a commit."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", model)
    return bool(is_name) and not model.endswith(".safetensors")


def transformers() -> Any:
    require_extra("speech", "this model", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers


def transformers_version() -> str:
    """Without importing it, which takes a second."""
    require_extra("speech", "this model", "transformers")
    return importlib.metadata.version("transformers")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise HoplineError(
            f"cannot read {path}: {error}.\nDelete it, and fetch it again."
        ) from None


def weight_files(folder: Path) -> list[Path]:
    """The one file, or else the shards."""
    if (folder / _WEIGHTS).is_file() or not (folder / _SHARD_INDEX).is_file():
        return [folder / _WEIGHTS]
    shards = set(read_json(folder / _SHARD_INDEX)["weight_map"].values())
    return [folder / name for name in sorted(shards)]


def _missing_files(folder: Path) -> list[str]:
    needed: list[tuple[str, ...]] = [("config.json",)]
    needed += [(path.name,) for path in weight_files(folder)]
    if (folder / "config.json").is_file():
        needed += _OTHER_FILES.get(read_json(folder / "config.json").get("model_type", ""), ())
    missing = (names[0] for names in needed if not any((folder / x).is_file() for x in names))
    return list(dict.fromkeys(missing))


def fetch(model: str) -> Path:
    """Its folder. A name is downloaded once, with a progress bar, and needs no network after.

    The folder of a name is called after the commit that it holds.
    """
    folder = Path(model) if Path(model).is_absolute() else _snapshot(model)
    if missing := _missing_files(folder):
        raise HoplineError(
            f"{model} has no {', '.join(missing)}.\nSave the model, and any processor, in one "
            "folder with save_pretrained(). Only safetensors are read, since a pickle can run code."
        )
    return folder


def _snapshot(model: str) -> Path:
    require_extra("speech", f"fetching {model}", "huggingface_hub")
    import huggingface_hub

    name, _, revision = model.partition("@")
    revision = revision or PINNED_REVISIONS.get(name, "main")
    state = "it is not in the cache"
    # `snapshot_download` would ask the hub at every start, and follow a branch that has moved.
    config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str):
        # Other programs share the cache, and fetch only the files that they need.
        if not (missing := _missing_files(Path(config).parent)):
            return Path(config).parent
        state = f"the cache lacks its {', '.join(missing)}"
    log.info("Fetching %s from Hugging Face (this is kept for later starts).", model)
    try:
        # Once any file is cached, the download keeps quiet about a hub that it cannot reach.
        huggingface_hub.model_info(name, revision=revision)
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=_DOWNLOADED)
        )
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = _why_not_fetched(name, revision, error)
        raise HoplineError(f"cannot fetch {model}, and {state}: {reason}") from error


def fetch_file(repository: str, file: str, notice: str = "") -> Path:
    """It is downloaded once, and needs no network after. A download logs the `notice`."""
    require_extra("speech", f"fetching from {repository}", "huggingface_hub")
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    name = file.rpartition("/")[2]
    if notice:
        log.info("Fetching %s from Hugging Face (this is kept for later starts). %s", name, notice)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        raise HoplineError(
            f"{repository} has no {name}.\nSee https://huggingface.co/{repository} for its files."
        ) from None
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = _why_not_fetched(repository, "main", error)
        raise HoplineError(f"cannot fetch {name}, and it is not in the cache: {reason}") from error


def _why_not_fetched(name: str, revision: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated.\nAccept its terms on its page at Hugging Face, and {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such public model.\nCheck the name. If it is private, {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}.\nName another, as in {name}@main."
    cause = " ".join(str(error).split())[:200]
    return f"{cause}\nMend that and try again, or give a folder that holds the model."


def load(folder: Path, class_name: str) -> Any:
    """Safetensors only, and none of the folder's own code."""
    library = transformers()
    was_shown = library.logging.is_progress_bar_enabled()
    library.logging.disable_progress_bar()
    try:
        model, report = getattr(library, class_name).from_pretrained(
            folder, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:
        raise HoplineError(
            f"cannot load {folder}: {error}\nIf a file is damaged, fetch or save the model again."
        ) from error
    finally:
        if was_shown:
            library.logging.enable_progress_bar()
    if report["missing_keys"]:
        raise HoplineError(f"{folder} lacks weights of {class_name}.\nGive a whole model.")
    return model.float().eval()
