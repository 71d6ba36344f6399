"""What people write in place of our names. These words only lead a message to the right one."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from hopline.errors import suggest

FOR_GRAPHS = {
    "cancel-echo": "aec echo echo-cancel remove-echo",
    "captions": "asr speech-to-text srt stt transcribe transcript whisper",
    "copy": "convert passthrough transcode",
    "denoise": "clean enhance improve noise noise-reduction remove-noise suppress",
    "dereverb": "deverb remove-reverb",
    "keywords": "kws wake-word",
    "podcast": "loudness master normalise",
    "speak": "piper say text-to-speech tts",
    "upscale": "super-resolution",
    "vad": "detect-speech voice-activity",
    "video-denoise": "denoise-video",
}
FOR_NODE_TYPES = {
    "audio_in": "in input mic microphone source",
    "audio_out": "out output sink speaker speakers",
    "gain": "amplify volume",
    "loudness": "normalise normalize",
    "torch": "model module pytorch",
    "video_in": "camera webcam",
    "video_out": "display screen window",
}
FOR_PARAMETERS = {
    "db": "gain level volume",
    "hop": "hop_length",
    "hz": "cutoff freq frequency",
    "module": "class model",
    "path": "file model",
    "rate": "sample_rate sr to",
    "weights": "checkpoint state_dict",
    "window": "n_fft win_length",
}
_FOR_FROM = ("after", "form", "in", "input", "inputs", "source", "sources", "src")
FOR_CONNECTIONS = ("connections", "edges", "links", "next", "to")
HOW_NODES_CONNECT = "Remove it. A node reads the one above it, or those that its `from:` names."


def name_meant_by(word: str, names: Collection[str], others: Mapping[str, str]) -> str | None:
    """The one of `names` that a word is, misspells, or is another word for."""
    meanings = {other: name for name in names for other in others.get(name, "").split()}
    meanings |= {name: name for name in names}
    spelt = {each.replace("-", "_"): name for each, name in meanings.items()}
    close = difflib.get_close_matches(word[:100].lower().replace("-", "_"), spelt, 1, cutoff=0.8)
    return spelt[close[0]] if close else None


def suggest_key(key: str, known: Collection[str]) -> str:
    """The fix for a parameter that a node does not have."""
    if key.lower() in _FOR_FROM:
        return f"To say what a node reads, write `from:` in place of `{key}:`."
    if meant := name_meant_by(key, known, FOR_PARAMETERS):
        return suggest(meant, known)
    return HOW_NODES_CONNECT if key.lower() in FOR_CONNECTIONS else suggest(key, known)
