"""Reads YAML safely, keeping the line of every key, and writes YAML that reads back the same."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from hopline.errors import HoplineError
from hopline.files import read_text

MOST_BYTES, MOST_VALUES, MOST_DEPTH = 2**20, 100_000, 32
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_TAG = "tag:yaml.org,2002:"
# What an unquoted word means in a graph file. Any other word is text. Neither version of YAML has
# these rules: 1.1 reads 1e-3 as text, 016000 as octal and 1:30 as ninety, and 1.2 reads `no` as
# text, which would turn on a model's `causal: no`.
_WORDS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F_]+|0b[01_]+)",
    "float": r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+"
    r"|([-+]?(0|[1-9][0-9_]*)\.|\.[0-9])[0-9_]*([eE][-+][0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}


class Entries(dict[str, Any]):
    """A mapping that knows where each key was written."""

    def __init__(self, where: str = "") -> None:
        super().__init__()
        self.where = where
        self.places: dict[str, str] = {}

    def place(self, key: str) -> str:
        return self.places.get(key, self.where)


class OneLine(dict[str, Any]):
    """A mapping that is written as {key: value, ...}."""


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML keeps them on the class)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # Only between double quotes does a no-break space stay one when the file is read.
        return self.represent_scalar(f"{_TAG}str", text, '"' if _NO_BREAK_SPACE in text else None)

    def represent_one_line(self, mapping: OneLine) -> yaml.Node:
        return self.represent_mapping(f"{_TAG}map", mapping, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(OneLine, _Dumper.represent_one_line)
for _kind, _pattern in _WORDS.items():
    for _class in (_Loader, _Dumper):  # the dumper quotes text that looks like such a word
        _class.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def read(path: Path) -> Any:
    return _Reader(path).read(read_text(path, MOST_BYTES))


def read_value(text: str) -> Any:
    """One value, as given to `--set`. Plain text stays whole, with any `#` or `:` in it."""
    text = text.strip()
    is_word = any(re.fullmatch(pattern, text) for pattern in _WORDS.values())
    return _Reader("--set").read(text) if is_word or text.startswith(tuple("[{'\"")) else text


def write(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Reader:
    """Turns one text into lists, `Entries` and plain values, within the limits on size."""

    def __init__(self, source: Path | str) -> None:
        self._source = source
        self._values = 0
        self._scalars = yaml.constructor.SafeConstructor()

    def read(self, text: str) -> Any:
        # Text that was copied from a web page is often indented with no-break spaces.
        spaced = text.replace(_NO_BREAK_SPACE, " ")
        try:
            characters = list(spaced)
            for quoted in self._scan(spaced):
                characters[quoted] = text[quoted]
            root = yaml.compose("".join(characters), _Loader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = mark.line + 1 if mark else 1
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
            fix = _likely_fix(spaced.splitlines(), line)
            raise HoplineError(
                f"{self._source}:{line}: not valid YAML: {problem}.\n{fix}"
            ) from None
        return None if root is None else self._value(root, 0)

    def _scan(self, text: str) -> list[slice]:
        """Finds the quoted parts. It also refuses deep nesting, on which `compose` would crash."""
        quoted = []
        depth = 0
        for count, event in enumerate(yaml.parse(text, _Loader)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.ScalarEvent) and event.style in ("'", '"'):
                assert event.start_mark and event.end_mark
                quoted.append(slice(event.start_mark.index, event.end_mark.index))
            # Keys are events too, so there are more of those than of values.
            if depth > MOST_DEPTH or count > 1.5 * MOST_VALUES:
                raise self._too_large(event)
        return quoted

    def _place(self, node: Any) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"

    def _too_large(self, node: Any) -> HoplineError:
        return HoplineError(
            f"{self._place(node)}: the graph holds over {MOST_VALUES} values or {MOST_DEPTH} "
            "levels.\nLook for aliases that repeat each other."
        )

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MOST_VALUES or depth > MOST_DEPTH:
            raise self._too_large(node)
        if not node.tag.startswith(_TAG) or "python" in node.tag:
            raise HoplineError(f"{self._place(node)}: tags are not allowed.\nRemove {node.tag}.")
        if isinstance(node, yaml.SequenceNode):
            return self._list(node, depth)
        if isinstance(node, yaml.MappingNode):
            return self._entries(node, depth)
        if node.tag.removeprefix(_TAG) not in _WORDS:
            return node.value
        try:
            return self._scalars.construct_object(node)
        except (ValueError, KeyError, IndexError):  # as for `!!int loud`. Its node will say so.
            return node.value

    def _list(self, node: yaml.SequenceNode, depth: int) -> list[Any]:
        neighbours = list(itertools.pairwise(node.value))
        gaps = {after.start_mark.index - before.end_mark.index for before, after in neighbours}
        # [0,5,1] is three numbers. Only uneven spacing, as in [0,5, 0,5], hints at decimal commas.
        if len(gaps) > 1:
            for before, after in neighbours:
                self._refuse_decimal_comma(before, after)
        return [self._value(item, depth + 1) for item in node.value]

    def _entries(self, node: yaml.MappingNode, depth: int) -> Entries:
        for (_, value), (next_key, _) in itertools.pairwise(node.value):
            self._refuse_decimal_comma(value, next_key)
        entries = Entries(self._place(node))
        merged = {}
        for key, value in node.value:
            where = self._place(key)
            if not isinstance(key, yaml.ScalarNode):
                raise HoplineError(f"{where}: a key must be a plain name.")
            if key.value in entries:
                raise HoplineError(
                    f"{where}: '{key.value}' is already set at {entries.place(key.value)}.\n"
                    "Rename or remove one of them."
                )
            item = self._value(value, depth + 1)
            if key.value == "<<" and isinstance(item, dict):
                merged = item
            else:
                entries[key.value] = item
                entries.places[key.value] = where
        for name, item in merged.items():
            entries.setdefault(name, item)
        return entries

    def _refuse_decimal_comma(self, before: yaml.Node, after: yaml.Node) -> None:
        """In brackets, YAML takes 0,5 for two entries."""
        has_no_space = after.start_mark.index == before.end_mark.index + 1
        if not has_no_space or not isinstance(before.value, str):
            return
        pair = f"{before.value},{after.value}"
        if re.fullmatch(r"[+-]?\d+,\d+\s*[a-zA-Z]*", pair):
            raise HoplineError(
                f"{self._place(after)}: the comma in {pair} could mean two things.\n"
                "Write a decimal point, or put a space after the comma."
            )


def _likely_fix(lines: list[str], line: int) -> str:
    """The advice for a syntax error on this line, which counts from 1."""
    here = lines[line - 1] if line <= len(lines) else ""
    above = lines[line - 2] if 2 <= line <= len(lines) + 1 else ""
    if "\t" in here:
        return "Use spaces, not tabs."
    if here.startswith("```"):
        return "Remove the ``` lines around it."
    if ";" in here:
        return "Separate its entries with commas, not semicolons."
    if re.match(r"\w[^:#]*$", above):
        return "Start a title or a remark with #."
    return "Check its indentation, colons and brackets."
