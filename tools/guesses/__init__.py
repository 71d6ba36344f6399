"""Answers a refused command line with the one that was probably meant. It never runs that one."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.graph import reader
from hopline.media import targets
from hopline.tools import console
from hopline.tools.commands.options import is_model, load_graph
from hopline.tools.guesses import ports
from hopline.tools.guesses.line import INPUT_FLAGS, OUTPUT_FLAGS, Line, NoGuess, close_to, split
from hopline.tools.guesses.settings import as_setting, corrected_option

_OTHER_NAMES = {"list": "graphs", "models": "graphs", "studio": "serve", "ui": "serve"}
_DEMOS = {"mic": "mic", "camera": "webcam"}  # by their device
_NEEDS_ONLY_A_GRAPH = ("run", "serve", "plan")


def corrected(
    words: Sequence[str], commands: Mapping[str, Any], misplaced: Collection[str] = ()
) -> str | None:
    """None if there is no guess, or nothing to correct. `misplaced` flags are left out.

    It loads the graph that the line names, and so imports that graph's own nodes.
    """
    if not words:
        return None
    if telling := _command_that_tells(words, commands):
        return console.as_typed(telling)
    name, rest = _command(words, commands)
    takes_value = {
        flag: not each.is_flag
        for each in commands[name].params
        for flag in (*each.opts, *each.secondary_opts)
        if flag.startswith("-")
    }
    line = split(name, rest, takes_value)
    if name in _NEEDS_ONLY_A_GRAPH and line.loose and is_model(line.loose[0]):
        return console.as_typed(["check", line.loose[0]])
    typed = copy.deepcopy(line)
    line.options = [option for option in line.options if option[0] not in misplaced]
    try:
        _correct(line)
    except (NoGuess, HoplineError):
        return None
    if line == typed and name == words[0]:
        return None
    if name == "run" and not line.values(*INPUT_FLAGS):
        line.options.append(("-i", "FILE"))
    return line.as_typed()


def _command_that_tells(words: Sequence[str], commands: Collection[str]) -> list[str] | None:
    """For a line that asks about Hopline, a command or a graph."""
    match list(words):
        case ["version" | "-version" | "-v" | "-V"]:
            return ["--version"]
        case ["help", *topic]:
            return [*(word for word in topic[:1] if word in commands), "--help"]
        case ["graphs" | "nodes", graph] if graph in reader.shipped():
            return ["plan", graph]
    return None


def _command(words: Sequence[str], commands: Collection[str]) -> tuple[str, Sequence[str]]:
    """The command that was meant, and the words that are its arguments."""
    name, *rest = words
    if name == "demo" and rest and os.path.lexists(rest[0]) and Path(rest[0]).suffix:
        return "run", rest
    meant = name if name in commands else _OTHER_NAMES.get(name) or close_to(name, commands)
    return (meant, rest) if meant else ("run", words)


def _correct(line: Line) -> None:
    if line.command == "demo":
        line.loose = [_DEMOS.get(ports.device_meant_by(word), word) for word in line.loose]
    graph = _find_graph(line) if "--set" in line.takes_value else None
    line.options = [corrected_option(*option, line, graph) for option in line.options]
    if any(line.takes_value[flag] == (value is None) for flag, value in line.options):
        raise NoGuess
    if not graph:
        return
    line.loose, others, files = line.loose[:1], line.loose[1:], []
    for word in others:
        key, equals, value = word.partition("=")
        if equals and not os.path.lexists(word) and (setting := as_setting(key, value, graph)):
            line.options.append(setting)
        elif word.isdecimal() and "--port" in line.takes_value:
            line.options.append(("--port", word))
        else:
            files.append(word)
    ports.place(line, files, graph)
    # What would be refused too ends the guess.
    load_graph(line.loose[0], line.values("--set"))
    if line.command == "run" and line.values(*INPUT_FLAGS):
        ports.require_bound(line, graph)


def _find_graph(line: Line) -> Graph:
    """Corrects its name or adds one, and moves that to the front."""
    for word in line.loose:
        is_own = word.lower().endswith((".yaml", ".yml")) and os.path.lexists(word)
        if name := word if is_own else reader.meant_by(re.sub(r"\.ya?ml$", "", word)):
            line.loose.remove(word)
            break
    else:
        name = _likeliest_graph(line)
    line.loose.insert(0, name)
    return load_graph(name, ())


def _likeliest_graph(line: Line) -> str:
    """For a line that names only files and devices."""
    loose = [ports.device_meant_by(word) for word in line.loose]
    if line.command not in _NEEDS_ONLY_A_GRAPH or not all(map(ports.looks_like_target, loose)):
        raise NoGuess
    if any(value in reader.shipped() for _, value in line.options):
        raise NoGuess  # a flag that takes no value may have been given the graph's name
    source, *others = [*line.values(*INPUT_FLAGS), *loose, *line.values(*OUTPUT_FLAGS)] or [""]
    if source.lower().endswith(".txt"):
        return "speak"
    if any(targets.only_kind(target) == "events" for target in others):
        return "captions"
    return "video-denoise" if targets.is_camera(ports.device_meant_by(source)) else "denoise"
