"""The licence and the credits of weights files, as their model cards give them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from hopline.files import digest
from hopline.models.header import shipped_models

_CODE = (
    "The code is Hopline's, under the Apache License 2.0: https://www.apache.org/licenses/LICENSE-2.0\n"
    "What was compiled from a model that Hopline does not ship keeps that model's licence."
)
_LINK = re.compile(r"\[([^\]]*)\]\(([^)]*)\)")


def notice(weights: Iterable[Path]) -> str:
    """Plain text, to go wherever these weights go. A copy of a shipped file is known by content."""
    paragraphs, cards = [_CODE], list[Path]()
    for path in dict.fromkeys(weights):
        checksum = digest(path)
        if card := _card_of(path, checksum):
            licence = re.search(r"Licence: (\S+?)\.(?:\s|$)", card.read_text("utf-8"))
            assert licence, f"{card} names no licence"
            paragraphs.append(f"Weights: {card.stem}, SHA-256 {checksum}\nLicence: {licence[1]}")
            cards.append(card)
        else:
            paragraphs.append(
                f"Weights: {path.name}, SHA-256 {checksum}\n"
                "Hopline does not ship these, so add their licence and credits yourself."
            )
    return "\n\n".join([*paragraphs, *_credits(cards)]) + "\n"


def _card_of(path: Path, checksum: str) -> Path | None:
    size = path.stat().st_size
    for shipped in shipped_models().values():
        if shipped.stat().st_size == size and digest(shipped) == checksum:
            return shipped.with_suffix(".md")
    return None


def _credits(cards: list[Path]) -> list[str]:
    """Those of these cards, and of every card that their credits refer to."""
    found: dict[Path, str] = {}
    while cards:
        card, *cards = cards
        if card not in found:
            text = card.read_text("utf-8").partition("\n## Credits\n")[2].partition("\n## ")[0]
            links = (link for _, link in _LINK.findall(text) if link.endswith(".md#credits"))
            cards += [card.with_name(link.removesuffix("#credits")) for link in links]
            found[card] = _LINK.sub(_as_plain_text, text).strip()
    return [f"Credits for {card.stem}:\n{text}" for card, text in found.items()]


def _as_plain_text(link: re.Match[str]) -> str:
    return f"{link[1]} ({link[2]})" if link[2].startswith("http") else link[1]
