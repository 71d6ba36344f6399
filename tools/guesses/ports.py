"""Guesses at a run's inputs and outputs."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from hopline.api.graph import Graph
from hopline.media import targets
from hopline.media.formats import FORMATS
from hopline.run.binding import bind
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
    if line.command == "run":
        words = _pipe_text(line, words) if graph.takes_text else words
        words = _name_devices(line, words)
    if "-i" in line.takes_value:
        words = _gather_folder(line, _place_inputs(line, words, graph))
    if "-o" in line.takes_value and not line.values(*OUTPUT_FLAGS):
        words = _place_output(line, words, graph)
    if words:
        raise NoGuess


def require_bound(line: Line, graph: Graph) -> None:
    """Raises unless every port of a run has its target."""
    bind(graph, line.values(*INPUT_FLAGS), "input")
    bind(graph, line.values(*OUTPUT_FLAGS), "output")


def _name_devices(line: Line, words: list[str]) -> list[str]:
    for index, (flag, value) in enumerate(line.options):
        if value and flag in (*INPUT_FLAGS, *OUTPUT_FLAGS):
            line.options[index] = flag, device_meant_by(value)
    return list(map(device_meant_by, words))


def _place_output(line: Line, words: list[str], graph: Graph) -> list[str]:
    """A file that exists may be a second input, so a new name is proposed in its place."""
    inputs = line.values(*INPUT_FLAGS)
    takes_folder = line.command == "export" or any(map(os.path.isdir, inputs))
    if len(words) > 1 or (words and not (takes_folder or looks_like_target(words[0]))):
        return words
    output: str | None
    if words and not _is_file(words[0]):
        output = words[0]
    elif line.command == "export":
        form = next(iter(line.values("--format")), "onnx")
        output = _unused(graph.definition.path.stem, _EXPORT_SUFFIXES.get(form, ""))
    else:
        sources = list(bind(graph, inputs, "input").values()) if inputs else []
        output = _output_for(sources[0], graph) if sources and _can_be_read(sources[0]) else None
    if not output:
        return words
    line.options.append(("-o", output))
    return []


def _is_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113 (it does not raise on a long text)


def _can_be_read(target: str) -> bool:
    return os.path.lexists(target) or target == targets.PIPE or targets.is_live(target)


def _pipe_text(line: Line, words: list[str]) -> list[str]:
    """Text that was typed in place of its file goes in by a pipe. Returns the other words."""
    inputs = line.values(*INPUT_FLAGS)
    typed, rest = (inputs, words) if inputs else (words, [])
    if not inputs and len(words) > 1 and looks_like_target(words[-1]):
        typed, rest = words[:-1], words[-1:]
    names_a_file = any(_can_be_read(word) or re.fullmatch(r"\S+\.\w+", word) for word in typed)
    if not typed or len(inputs) > 1 or names_a_file:
        return words
    line.piped_text = " ".join(typed)
    line.options = [option for option in line.options if option[0] not in INPUT_FLAGS]
    line.options.append(("-i", targets.PIPE))
    return rest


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
    """Several files, as `takes/*` gives, become their folder, but only if it holds no others."""
    files, outputs = [*line.values(*INPUT_FLAGS), *words], line.values(*OUTPUT_FLAGS)
    is_to_folder = len(outputs) == 1 and not looks_like_target(outputs[0])
    if not (words and is_to_folder and all(map(_is_file, files))):
        return words
    if set((folder := Path(files[0]).parent).iterdir()) != set(map(Path, files)):
        return words
    line.options = [option for option in line.options if option[0] not in INPUT_FLAGS]
    line.options.append(("-i", str(folder)))
    return []


def _output_for(source: str, graph: Graph) -> str | None:
    """None if the graph gives only events, which need no output."""
    kinds = {graph.kinds(port)[0] for port in graph.outputs} - {"events"}
    if not kinds:
        return None
    kind = "video" if "video" in kinds else min(kinds)
    if targets.is_live(source) and kinds in ({"audio"}, {"video"}):
        return "speaker" if kind == "audio" else "window"
    path = Path("live" if targets.is_live(source) else source)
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
