"""Guesses at a run's inputs and outputs."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from hopline.api.graph import Graph
from hopline.media import targets
from hopline.media.formats import FORMATS
from hopline.tools.guesses.line import INPUT_FLAGS, OUTPUT_FLAGS, Line, NoGuess

_SUFFIXES = {"audio": ".wav", "video": ".mp4", "tokens": ".hop", "features": ".npy"}
_EXPORT_SUFFIXES = {"onnx": ".onnx", "ladspa": ".so", "c": ""}
_OTHER_WORDS = {
    "microphone": "mic",
    "speakers": "speaker",
    "headphones": "speaker",
    "webcam": "camera",
    "cam": "camera",
    "screen": "window",
    "display": "window",
    "stdin": targets.PIPE,
    "stdout": targets.PIPE,
}


def device_meant_by(word: str) -> str:
    """The word itself, unless it is another word for a device."""
    return word if os.path.lexists(word) else _OTHER_WORDS.get(word.lower(), word)


def looks_like_target(word: str) -> bool:
    suffixes = (*FORMATS, *targets.EVENT_SUFFIXES, *_SUFFIXES.values())
    return word.lower().endswith(suffixes) or word == targets.PIPE or targets.is_live(word)


def place(line: Line, words: list[str], graph: Graph) -> None:
    """Takes the loose `words` as the inputs that are missing, and then as an output."""
    words = _pipe_text(line, words) if graph.takes_text and line.command == "run" else words
    if "-i" in line.takes_value:
        words = _gather_folder(line, _place_inputs(line, words, graph))
    inputs, has_output = line.values(*INPUT_FLAGS), bool(line.values(*OUTPUT_FLAGS))
    if len(words) == 1 and "-o" in line.takes_value and _may_be_output(words[0], line):
        line.options.append(("-o", words.pop()))
    elif line.command == "run" and inputs and not has_output:
        if output := _output_for(inputs[0], graph):
            line.options.append(("-o", output))
        words = [word for word in words[:1] if not Path(word).is_file()] + words[1:]
    elif line.command == "export" and not has_output:
        form = next(iter(line.values("--format")), "onnx")
        name = _unused(graph.definition.path.stem, _EXPORT_SUFFIXES.get(form, ""))
        line.options.append(("-o", name))
    if words:
        raise NoGuess


def _can_be_read(target: str) -> bool:
    return os.path.lexists(target) or target == targets.PIPE or targets.is_live(target)


def _may_be_output(word: str, line: Line) -> bool:
    """A file that exists may be a second input, so it is never proposed as the output."""
    takes_folder = line.command == "export" or any(map(os.path.isdir, line.values(*INPUT_FLAGS)))
    return (takes_folder or looks_like_target(word)) and not Path(word).is_file()


def _pipe_text(line: Line, words: list[str]) -> list[str]:
    """Text that was typed in place of its file goes in by a pipe. Returns the other words."""

    def is_text(word: str) -> bool:
        return not (_can_be_read(word) or looks_like_target(word))

    inputs = line.values(*INPUT_FLAGS)
    if not (text := list(filter(is_text, inputs or words))) or len(inputs) > 1:
        return words
    line.piped_text = " ".join(text)
    line.options = [option for option in line.options if option[0] not in INPUT_FLAGS]
    line.options.append(("-i", targets.PIPE))
    return [word for word in words if word not in text]


def _place_inputs(line: Line, words: list[str], graph: Graph) -> list[str]:
    """Returns the words that are left."""
    if not words or line.values(*INPUT_FLAGS):
        return words
    kinds = [graph.kinds(port) for port in graph.inputs]
    ports = graph.inputs if len(set(kinds)) < len(kinds) else [""]
    inputs = words[: len(ports)]
    if len(inputs) < len(ports) or not all(map(_can_be_read, inputs)):
        raise NoGuess
    for port, target in zip(ports, inputs, strict=True):
        line.options.append(("-i", f"{port}={target}" if port else target))
    return words[len(ports) :]


def _gather_folder(line: Line, words: list[str]) -> list[str]:
    """Several files for one output folder, as `*.wav` gives, become the folder that holds them."""
    files = [Path(word) for word in (*line.values(*INPUT_FLAGS), *words)]
    outputs, folders = line.values(*OUTPUT_FLAGS), {file.parent for file in files}
    is_to_folder = len(outputs) == 1 and not looks_like_target(outputs[0])
    if not (words and is_to_folder and len(folders) == 1 and all(map(Path.is_file, files))):
        return words
    line.options = [option for option in line.options if option[0] not in INPUT_FLAGS]
    line.options.append(("-i", str(folders.pop())))
    return []


def _output_for(source: str, graph: Graph) -> str | None:
    """None if the graph gives only events, which need no output."""
    kinds = {graph.kinds(port)[0] for port in graph.outputs} - {"events"}
    if not kinds:
        return None
    kind = "video" if "video" in kinds else min(kinds)
    if targets.is_live(source) and kinds in ({"audio"}, {"video"}):
        return "speaker" if kind == "audio" else "window"
    path = Path("live" if targets.is_live(source) else source.rpartition("=")[2])
    suffix = path.suffix.lower()
    if path.is_dir():
        suffix = ""
    elif kind != "audio" or suffix not in FORMATS:
        suffix = _SUFFIXES[kind]
    stem = path.absolute().stem.lstrip("-") or "output"
    return _unused(f"{stem}-{graph.definition.path.stem}", suffix)


def _unused(stem: str, suffix: str) -> str:
    names = (f"{stem}-{n}{suffix}" if n > 1 else stem + suffix for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
