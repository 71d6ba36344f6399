"""Numbers as people and spreadsheets write them, with either decimal mark."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

# A number with thousands separators, and one whose only mark could be that or a decimal mark.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\1\d{3})*(?P<fraction>(?!\1)[.,]\d+)?")
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def cell_text(cell: Any) -> str:
    return str(cell).strip().replace("−", "-")


def value_of(text: str) -> float:
    """NaN if it is no number. The one mark of 1,500 or 1.500 is taken as the decimal mark."""
    if (grouped := _GROUPED.fullmatch(text)) and not AMBIGUOUS.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def is_number(cell: Any) -> bool:
    return not math.isnan(value_of(cell_text(cell)))


def decimal_marks(texts: Collection[str]) -> set[str]:
    """The decimal marks that some number leaves no doubt of, as 0,5 and 1.500,25 do the comma."""
    marks = set()
    for text in texts:
        if grouped := _GROUPED.fullmatch(text):
            text = grouped["fraction"] or ""
        marks |= set(text) & set(".,")
    return marks
