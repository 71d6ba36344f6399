"""Writes values as C. Whatever comes from a graph passes through here, and so stays text."""

from __future__ import annotations

import hashlib
import importlib.resources
import re
import string
from collections.abc import Iterable, Mapping

_LONGEST_NAME = 40
# Without a quote, a backslash, a star or a question mark, text can end no string or comment, and
# holds no trigraph.
_PLAIN = frozenset(string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_`{|}~")


def identifier(name: str) -> str:
    """The prefix of an export's symbols and files. It is no keyword, and none of libc's names."""
    spelt = "".join(x if x.isascii() else f"u{ord(x):x}" for x in name)
    word = re.sub(r"[^a-z0-9]+", "_", spelt.lower()).strip("_")
    if not 0 < len(word) <= _LONGEST_NAME:
        word = word[: _LONGEST_NAME - 8] + hashlib.sha256(spelt.encode()).hexdigest()[:8]
    return f"hopline_{word}"


def quoted(text: str) -> str:
    """A string of UTF-8, which is also safe inside a comment."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(x) if chr(x) in _PLAIN else f"\\{x:03o}" for x in encoded) + '"'


def value(x: object) -> str:
    """A str is taken as code, so quote any that is not."""
    if isinstance(x, bool):
        return "true" if x else "false"
    return repr(x).removesuffix(".0") if isinstance(x, float) else str(x)


def fields(**members: object) -> str:
    return "{" + ", ".join(f".{name} = {value(x)}" for name, x in members.items()) + "}"


def block(items: Iterable[str]) -> str:
    """Braces, with a line for each item. C has no empty array, so no items give one of zeros."""
    lines = "".join(f"{item},\n" for item in items)
    indented = "".join(f"    {line}\n" for line in lines.splitlines())
    return f"{{\n{indented}}}" if lines else "{{0}}"


def constants(values: Mapping[str, object]) -> str:
    return f"enum {block(f'{name} = {value(x)}' for name, x in values.items())};"


def from_template(template: str, prefix: str, **parts: str) -> str:
    """One of the files in c/, with the export's own names, and `parts` for each `$name`."""
    text = (importlib.resources.files("hopline.export") / "c" / template).read_text("utf-8")
    names = {"hopline_graph": prefix, "HOPLINE_GRAPH": prefix.upper()}
    text = re.sub("|".join(names), lambda found: names[found[0]], text)
    return string.Template(text).substitute(parts)
