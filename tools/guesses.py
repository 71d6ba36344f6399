"""Answers a refused command line with the one that was probably meant. It never runs that one."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph, load
from hopline.errors import HoplineError
from hopline.graph import reader, registry
from hopline.graph.outline import OPTIONS
from hopline.media import targets
from hopline.media.formats import FORMATS

_OTHER_NAMES = {"list": "graphs", "models": "graphs", "studio": "serve", "ui": "serve"}
_OTHER_FLAGS = {
    "--in": "-i",
    "--out": "-o",
    "--overwrite": "--force",
    "-f": "--force",
    "-y": "--force",
}
_SUFFIXES = {"audio": ".wav", "video": ".mp4", "tokens": ".hop", "features": ".npy"}


@dataclass
class _Line:
    """The words after the command's name."""

    loose: list[str] = field(default_factory=list)
    options: list[tuple[str, str | None]] = field(default_factory=list)

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.options if flag in flags and value is not None]


def corrected(
    words: Sequence[str], commands: Mapping[str, Any], misplaced: Collection[str] = ()
) -> list[str] | None:
    """None if there is no guess, or nothing to correct. `misplaced` flags are left out."""
    if not words or words[0].startswith("-"):
        return None
    name, *rest = words
    if name not in commands:
        if meant := _OTHER_NAMES.get(name) or _close_to(name, commands):
            name = meant
        else:
            name, rest = "run", list(words)
    parameters = commands[name].params
    takes_value = {
        flag: not each.is_flag for each in parameters for flag in each.opts if flag[0] == "-"
    }
    typed = _split(rest, takes_value)
    line = _Line(list(typed.loose), [each for each in typed.options if each[0] not in misplaced])
    try:
        graph = _find_graph(line) if "--set" in takes_value and line.loose else None
        line.options = [_option(*each, takes_value, graph) for each in line.options]
        if graph:
            _place_loose_words(line, graph, name, takes_value)
    except HoplineError:
        return None
    if line == typed and name == words[0]:
        return None
    if name == "run" and not line.values("-i", "--input"):
        line.options.insert(0, ("-i", "FILE"))
    return [name, *line.loose, *(x for pair in line.options for x in pair if x is not None)]


def _close_to(word: str, known: Collection[str]) -> str | None:
    """Only a slip of the fingers, since `denoise` must not pass for `devices`."""
    return next(iter(difflib.get_close_matches(word.lower(), known, 1, cutoff=0.75)), None)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _split(words: Sequence[str], takes_value: Mapping[str, bool]) -> _Line:
    line, left = _Line(), list(words)
    while left:
        word = left.pop(0)
        flag, equals, value = word.partition("=")
        if not _is_flag(word):
            line.loose.append(word)
        elif equals:
            line.options.append((flag, value))
        else:
            may_follow = bool(left) and not _is_flag(left[0])
            known = takes_value.get(_OTHER_FLAGS.get(flag, flag))
            follows = may_follow and (not Path(left[0]).is_file() if known is None else known)
            line.options.append((flag, left.pop(0) if follows else None))
    return line


def _find_graph(line: _Line) -> Graph:
    """Corrects its name, and moves that to the front."""
    for word in line.loose:
        is_own = word.lower().endswith((".yaml", ".yml")) and Path(word).is_file()
        if name := word if is_own else reader.meant_by(word):
            line.loose.remove(word)
            line.loose.insert(0, name)
            return load(name)
    raise HoplineError("no word names a graph.")


def _option(
    flag: str, value: str | None, takes_value: Mapping[str, bool], graph: Graph | None
) -> tuple[str, str | None]:
    if flag == "--set" and graph and value and "=" in value:
        key, _, given = value.partition("=")
        return flag, f"{_setting(key, graph) or key}={given}"
    if flag in takes_value:
        return flag, value
    bare = flag.lstrip("-")
    if _OTHER_FLAGS.get(flag) in takes_value:
        return _OTHER_FLAGS[flag], value
    if graph and (setting := _setting(bare.replace("-", "_"), graph)):
        return "--set", f"{setting}={'true' if value is None else value}"
    if meant := _close_to(f"--{bare}", takes_value):
        return meant, value
    raise HoplineError(f"nothing is like {flag}.")


def _setting(key: str, graph: Graph) -> str | None:
    """A parameter of the graph, or else of the one node that has it."""
    outline = graph.definition.outline
    own = [*(outline.params if outline else ()), *OPTIONS]
    if key in own or "." in key:
        return key
    owners = [
        name
        for name, declared in graph.definition.nodes.items()
        if key in registry.parameters(type(declared.node))
    ]
    return f"{owners[0]}.{key}" if len(owners) == 1 else _close_to(key, own)


def _place_loose_words(
    line: _Line, graph: Graph, command: str, takes_value: Mapping[str, bool]
) -> None:
    """They are settings, then the inputs that are missing, and then outputs."""
    name, *loose = line.loose
    line.loose, files = [name], []
    for word in loose:
        key, equals, value = word.partition("=")
        if equals and not Path(word).exists() and (setting := _setting(key, graph)):
            line.options.append(("--set", f"{setting}={value}"))
        else:
            files.append(word)
    placed: list[tuple[str, str | None]] = []
    inputs = line.values("-i", "--input")
    if files and not inputs and "-i" in takes_value:
        kinds = [graph.kinds(port) for port in graph.inputs]
        ports = graph.inputs if len(set(kinds)) < len(kinds) else [""]
        inputs, files = files[: len(ports)], files[len(ports) :]
        if len(inputs) < len(ports) or not all(map(_can_be_read, inputs)):
            raise HoplineError("an input is missing.")
        placed += [("-i", f"{x}={y}" if x else y) for x, y in zip(ports, inputs, strict=True)]
    # A file that exists may be a second input, so it is never proposed as the output.
    if len(files) == 1 and "-o" in takes_value and not Path(files[0]).is_file():
        placed.append(("-o", files.pop()))
    elif command == "run" and inputs and not line.values("-o", "--output"):
        placed += [("-o", each) for each in _outputs_for(inputs[0], Path(name).stem, graph)]
        files = files[1:]
    if files:
        raise HoplineError("words are left over.")
    line.options[:0] = placed


def _can_be_read(target: str) -> bool:
    return os.path.lexists(target) or target == targets.PIPE or targets.is_live(target)


def _outputs_for(source: str, graph_name: str, graph: Graph) -> Iterator[str]:
    """One that does not exist yet, unless the graph gives only events, which need none."""
    kinds = {graph.kinds(port)[0] for port in graph.outputs} - {"events"}
    if not kinds:
        return
    kind = "video" if "video" in kinds else min(kinds)
    if targets.is_live(source) and kinds in ({"audio"}, {"video"}):
        yield "speaker" if kind == "audio" else "window"
        return
    path = Path("live" if targets.is_live(source) else source.rpartition("=")[2])
    suffix = path.suffix.lower()
    if path.is_dir():
        suffix = ""
    elif kind != "audio" or suffix not in FORMATS:
        suffix = _SUFFIXES[kind]
    stem = f"{path.absolute().stem.lstrip('-') or 'output'}-{graph_name}"
    names = (f"{stem}-{n}{suffix}" if n > 1 else stem + suffix for n in itertools.count(1))
    yield next(name for name in names if not os.path.lexists(name))
