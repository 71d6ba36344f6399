"""Words the library's messages for the command line.

The library names its Python arguments, in three forms, and a command's user is shown flags:

    force=True, allow_loss='depth'    --force, --allow-loss depth
    the bit_rate option               --bit-rate
    the setting latency=48ms          --set latency=48ms
"""

from __future__ import annotations

import ast
import re

_LONG = (
    "allow_loss bit_rate ca_file codec force format host port quality rate reconnect report slack "
    "slots start"
)
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in _LONG.split()}
_FLAGS |= {"input": "-i", "output": "-o"}
_NAME = "|".join(_FLAGS)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Only whole words are changed, so that a file's name stays as it is.
_MENTION = re.compile(
    rf"(?<!\S)(?:(?P<name>{_NAME})=(?P<value>True|{_QUOTED})|the (?P<option>{_NAME}) option)"
    r"(?=[.,:]?(?:\s|$))|\bthe setting (?=\S+=)"
)


def _as_flag(mention: re.Match[str]) -> str:
    if mention["option"]:
        return _FLAGS[mention["option"]]
    if not mention["name"]:
        return "--set "
    try:
        value = ast.literal_eval(mention["value"])
    except SyntaxError:  # someone else's text, which only looks like ours
        return mention[0]
    return _FLAGS[mention["name"]] if value is True else f"{_FLAGS[mention['name']]} {value}"


def with_flags(message: str) -> str:
    return _MENTION.sub(_as_flag, message)
