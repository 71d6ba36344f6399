"""Reads YAML safely, keeping the line of every key."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from hopline.errors import HoplineError
from hopline.files import read_text

MOST_BYTES, MOST_VALUES, MOST_DEPTH = 2**20, 100_000, 32


class Entries(dict[str, Any]):
    """A mapping that knows where each key was written."""

    def __init__(self, where: str = "") -> None:
        super().__init__()
        self.where = where
        self.places: dict[str, str] = {}

    def place(self, key: str) -> str:
        return self.places.get(key, self.where)


def _likely_fix(lines: list[str], line: int) -> str:
    here = "".join(lines[line - 1 : line])
    hints = {
        "Use spaces, not tabs.": "\t" in here,
        "Remove the ``` lines around it.": here.startswith("```"),
        "Part its entries with commas, not semicolons.": ";" in here,
        "Start a title or a remark with #.": line > 1 and re.match(r"\w[^:#]*$", lines[line - 2]),
    }
    return next(
        (x for x, fits in hints.items() if fits), "Check its indentation, colons and brackets."
    )


def _refuse_decimal_comma(before: yaml.Node, after: yaml.Node, where: str) -> None:
    """In brackets, YAML takes 0,5 for two entries."""
    is_joined = after.start_mark.index == before.end_mark.index + 1
    pair = f"{before.value},{after.value}" if is_joined and isinstance(before.value, str) else ""
    if re.fullmatch(r"[+-]?\d+,\d+\s*[a-zA-Z]*", pair):
        raise HoplineError(
            f"{where}: the comma in {pair} could mean two things.\n"
            "Write a decimal point, or put a space after the comma."
        )


class _Reader:
    def __init__(self, path: Path | str) -> None:
        self._path, self._values = path, 0
        self._scalars = yaml.constructor.SafeConstructor()

    def read(self, text: str) -> Any:
        # Text that was copied from a web page is often indented with no-break spaces.
        spaced = text.replace("\N{NO-BREAK SPACE}", " ")
        characters = list(spaced)
        try:
            depth = 0
            for count, event in enumerate(yaml.parse(spaced, _Loader)):  # first: composing recurses
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MOST_DEPTH or count > 1.5 * MOST_VALUES:
                    raise self._too_large(event)
                if getattr(event, "style", None) in ("'", '"'):  # quoted text stays as it is
                    assert event.start_mark and event.end_mark
                    quoted = slice(event.start_mark.index, event.end_mark.index)
                    characters[quoted] = text[quoted]
            root = yaml.compose("".join(characters), _Loader)
            return None if root is None else self._value(root, 0)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = mark.line + 1 if mark else 1
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            fix = _likely_fix(spaced.splitlines(), line)
            raise HoplineError(f"{self._path}:{line}: not valid YAML: {problem}.\n{fix}") from None

    def _place(self, node: Any) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _too_large(self, node: Any) -> HoplineError:
        return HoplineError(
            f"{self._place(node)}: the graph holds over {MOST_VALUES} values or {MOST_DEPTH} "
            "levels.\nLook for aliases that repeat each other."
        )

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MOST_VALUES or depth > MOST_DEPTH:
            raise self._too_large(node)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise HoplineError(f"{self._place(node)}: tags are not allowed.\nRemove {node.tag}.")
        if isinstance(node, yaml.SequenceNode):
            pairs = [*itertools.pairwise(node.value)]
            if len({b.start_mark.index - a.end_mark.index for a, b in pairs}) > 1:  # as [0,5, 0,5]
                for before, after in pairs:
                    _refuse_decimal_comma(before, after, self._place(after))
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._entries(node, depth)
        assert isinstance(node, yaml.ScalarNode)
        if not node.style and re.fullmatch(r"[+-]?\d+(\.\d*)?[eE][+-]?\d+", node.value):
            return float(node.value)  # YAML 1.1 takes 1e-3 for a word
        if node.tag.endswith(("int", "float")) and re.match(r"[+-]?0\d|.*:", node.value):
            return node.value  # and 016000 for octal, and 1:30 for ninety
        if not node.tag.endswith(("int", "float", "bool", "null")):
            return node.value
        try:
            return self._scalars.construct_object(node)
        except (ValueError, KeyError, IndexError):
            return node.value

    def _entries(self, node: yaml.MappingNode, depth: int) -> Entries:
        entries, merged = Entries(self._place(node)), {}
        for (_, before), (after, _) in itertools.pairwise(node.value):
            _refuse_decimal_comma(before, after, self._place(after))
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise HoplineError(f"{self._place(key)}: a key must be a plain name.")
            if key.value in entries:
                raise HoplineError(
                    f"{self._place(key)}: '{key.value}' is already set at "
                    f"{entries.place(key.value)}."
                    "\nRename or remove one of them."
                )
            item = self._value(value, depth + 1)
            if key.value == "<<" and isinstance(item, dict):
                merged = item
            else:
                entries[key.value], entries.places[key.value] = item, self._place(key)
        entries.update({key: item for key, item in merged.items() if key not in entries})
        return entries


_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read(path: Path) -> Any:
    return _Reader(path).read(read_text(path, MOST_BYTES))


def read_value(text: str) -> Any:
    """One value, as given to `--set`."""
    return _Reader("--set").read(text)
