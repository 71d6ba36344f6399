"""Other people's models: from a folder, or by name from the Hugging Face Hub."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError

log = logging.getLogger("hopline")
_FILES = ["*.json", "*.txt", "model.safetensors"]
_EXTRA = 'Install the speech extra:  pip install ".[speech]"  in a clone.'


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not model.endswith(".safetensors")


def transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise HoplineError(f"this model needs transformers.\n{_EXTRA}") from None
    transformers.logging.set_verbosity_error()
    return transformers


def fetch(model: str) -> Path:
    """Its folder. A name is downloaded once, with a progress bar, and needs no network after."""
    folder = Path(model)
    if not folder.is_absolute():
        folder = _cached(model) or _downloaded(model)
    if not all((folder / name).is_file() for name in ("config.json", "model.safetensors")):
        raise HoplineError(
            f"{model} has no config.json and model.safetensors.\nSave it with save_pretrained()."
        )
    return folder


def _snapshot(name: str, **options: Any) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise HoplineError(f"fetching {name} needs huggingface_hub.\n{_EXTRA}") from None
    return Path(snapshot_download(name, allow_patterns=_FILES, **options))


def _cached(name: str) -> Path | None:
    try:
        folder = _snapshot(name, local_files_only=True)
    except (OSError, ValueError):
        return None
    return folder if (folder / "model.safetensors").is_file() else None


def _downloaded(name: str) -> Path:
    log.info("Fetching %s from Hugging Face (this is kept for later starts).", name)
    try:
        return _snapshot(name)
    except HoplineError:
        raise
    except Exception as error:  # its HTTP client's errors share no base with its own
        cause = " ".join(str(error).split())[:200]
        raise HoplineError(
            f"cannot fetch {name}, and it is not in the cache: {cause}\n"
            "Check the name and the network, or give a folder that holds the model."
        ) from error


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
        raise HoplineError(f"cannot load {folder}: {error}\nFetch it again.") from error
    finally:
        if was_shown:
            library.logging.enable_progress_bar()
    if report["missing_keys"]:
        raise HoplineError(f"{folder} lacks weights of {class_name}.\nGive a whole model.")
    return model.float().eval()
