"""Finds where a recogniser got stuck, and said the same thing over and over."""

from __future__ import annotations

import re

# The shorter a phrase, the more often people really repeat it. Zeros also repeat in round numbers.
_LOOP = re.compile(r"(?!0)(.{1,4}?)\1{7,}|(.{5,12}?)\2{4,}|(.{13,200}?)\3{2,}", re.I | re.S)
# Spaces and punctuation vary from one round to the next, so they count only in long runs.
_COMPARED = re.compile(r"\w+|\W{4,}")


def first_loop(text: str) -> slice | None:
    """The part of the text that repeats the loop's first round. It works in any script."""
    places = [place for run in _COMPARED.finditer(text) for place in range(*run.span())]
    loop = _LOOP.search("".join(text[place] for place in places))
    if not loop:
        return None
    return slice(places[loop.end(loop.lastindex or 0) - 1] + 1, places[loop.end() - 1] + 1)
