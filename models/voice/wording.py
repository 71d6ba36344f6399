"""Rewrites what espeak-ng would read wrongly or leave out, such as "$3.50", as people say it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence

# The rules see a phrase with a line for each word. They add only spaces, and keep each line break,
# so every written word still has its own wording, by which its time is found.
_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

_FLAG, _EMOJI = "[\U0001f1e6-\U0001f1ff]{2}", "[\u2600-\u27bf\u2b00-\u2bff\U0001f300-\U0001faff]"
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_CURRENCY = f"[{''.join(_CURRENCIES)}]"
_AMOUNT = r"(?:\d+(?:,\d{2,3})*(?:\.\d+)?|\.\d+)"
_SCALE = rf"(?i:(?:{'|'.join(_SCALES)}|\n(?:{'|'.join(_SCALES.values())}))\b)"
_MONEY = (
    rf"(?P<minus>(?<![^\n(])[-−])?(?P<currency>{_CURRENCY})(?P<gap>\n?)"
    rf"(?P<amount>{_AMOUNT}{_SCALE}?(?:[-–](?P=currency)?{_AMOUNT}{_SCALE}?)?)"
)


def _money(found: re.Match[str]) -> str:
    one, many, one_cent, many_cents = _CURRENCIES[found["currency"]]
    amount = found["amount"].replace(found["currency"], "")
    if exact := re.fullmatch(r"([\d,]*)\.(\d\d)", amount):
        whole, cents = exact[1].lstrip("0"), int(exact[2])
        parts = [f"{whole or 0} {one if whole == '1' else many}"] if whole or not cents else []
        if cents:
            parts.append(f"{cents} {one_cent if cents == 1 else many_cents}")
        said = " and ".join(parts)
    else:
        said = re.sub(r"(?<=\d)[A-Za-z]+", lambda x: f" {_SCALES[x[0].lower()]}", amount)
        said = f"{re.sub('[-–]', ' to ', said)} {one if amount == '1' else many}"
    space = " " if found.string[found.end() :][:1].isalnum() else ""
    return f"{found['gap']} {'minus ' if found['minus'] else ''}{said}{space}"


def _time(found: re.Match[str]) -> str:
    hour, minute = int(found["hour"]), int(found["minute"])
    if minute:
        return f"{hour} oh {minute}"
    if re.match(r"(?i)\n?[ap]\.?m\b", found.string[found.end() :]):
        return f"{hour} "
    return f"{hour} o'clock" if 1 <= hour <= 12 else f"{hour} hundred"


_ANY_LANGUAGE: list[_Rule] = [
    # espeak-ng says only the first word of an emoji's name if anything touches it.
    ("[\ufe0e\ufe0f\U0001f3fb-\U0001f3ff]", ""),  # these choose its style, or a skin's tone
    (f"({_FLAG}|{_EMOJI})\u200d?", r" \1 "),
    (r"[A-Z]{16}(?=[A-Z]{4})", r"\g<0> "),  # it drops the end of a long word that it spells out
    (r"\A(\d{1,3})[.)](?=\n)", r"\1,"),  # a pause after the number of an item
    (r"(?<=[^\n|,.;:!?])\n\|(?=\n)", ",\n"),  # and after a cell of a table
]
_ENGLISH: list[_Rule] = [
    (_MONEY, _money),
    (r"(?<=:\d\d)-(?=\d\d?:)", " to "),
    # It is silent on these five signs.
    (r"(?<=\d)(\n?)–(?=\n?\d)", r"\1 to "),
    (r"(?<=\d\n)-(?=\n\d)", lambda found: "minus" if "=" in found.string else "dash"),
    (r"(?<=[\w)])\^(?=-?\w)", " to the power of "),
    (r"(?<![^\n(\d])<(?=\s*-?\d|\n\w\b)", " less than "),
    (r"(?:(?<=\n)|\A(?=>\d))>(?=\s*-?\d|\n\w\b)", " greater than "),
    (r"(?<![\d:])(?P<hour>[01]?\d|2[0-4]):(?P<minute>0\d)(?!:?\d)", _time),
]


def _plain(character: str) -> str:
    """espeak-ng reads out the code point of a letter in a style, such as bold or wide."""
    is_styled = unicodedata.decomposition(character).startswith(("<font>", "<wide>"))
    is_plain = not is_styled or not character.isalnum()
    return character if is_plain else unicodedata.normalize("NFKC", character)


def as_said(words: Sequence[str], language: str) -> list[str]:
    """What to say for each word of a phrase. "$2", "million" gives "2", "million dollars"."""
    lines = "".join(map(_plain, "\n".join(words)))
    is_english = re.match(r"en\b", language.rpartition("/")[2])
    for pattern, replacement in _ANY_LANGUAGE + (_ENGLISH if is_english else []):
        lines = re.sub(pattern, replacement, lines)
    return [" ".join(line.split()) for line in lines.split("\n")]
