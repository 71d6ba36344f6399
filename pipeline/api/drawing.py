"""A graph as an SVG picture: a row for each node, and its edges in columns down the side."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hopline.engine import cost
from hopline.graph.definition import Definition, Edge
from hopline.plan.bound import in_order
from hopline.plan.plan import Plan
from hopline.plan.rows import NodePlan
from hopline.units import compute_time, milliseconds

_WIDTH, _ROW, _COLUMN, _MARGIN, _CARD = 400, 47, 11, 14, 40
_PAPER, _PLATE, _INK, _FAINT, _WIRE = "#12161f", "#1b2130", "#e9edf5", "#98a3b8", "#56617a"
_REGIONS = ("#4fe0b5", "#ffb454", "#7cb7ff", "#f58bd0")
_FONT = "system-ui, -apple-system, 'Segoe UI', sans-serif"


@dataclass(frozen=True)
class _Wire:
    """An edge, from one row down to another."""

    start: int
    end: int
    column: int


@dataclass(frozen=True)
class _Card:
    """What is shown of one node."""

    name: str
    sources: Mapping[str, Edge]
    what: str
    colour: str = _FAINT
    backend: str = ""
    figures: str = ""
    share: float = 0.0  # of the time that the heaviest node takes


def _wires(cards: Sequence[_Card]) -> list[_Wire]:
    """Neighbouring rows join in column 0. Wires from one row may share any other column."""
    places = {card.name: place for place, card in enumerate(cards)}
    links = {(places[e.node], places[card.name]) for card in cards for e in card.sources.values()}
    wires = []
    last_wires: list[_Wire] = []  # for each column but 0, the wire that reaches furthest down it
    for start, end in sorted(links, key=lambda link: (link[0], -link[1])):
        if end == start + 1:
            wires.append(_Wire(start, end, 0))
            continue
        usable = (last for last in last_wires if last.start == start or last.end < start)
        last = next(usable, None)
        wire = _Wire(start, end, last.column if last else len(last_wires) + 1)
        if last is None:
            last_wires.append(wire)
        elif last.end < end:
            last_wires[wire.column - 1] = wire
        wires.append(wire)
    return wires


def _text(x: float, y: float, words: str, colour: str, size: int = 12, more: str = "") -> str:
    shown = html.escape("".join(c for c in words if c.isprintable()))
    return f'<text x="{x}" y="{y}" fill="{colour}" font-size="{size}" {more}>{shown}</text>'


def _box(x: float, y: float, width: float, height: float, corner: float, colour: str) -> str:
    size = f'width="{width}" height="{height}"'
    return f'<rect x="{x}" y="{y}" {size} rx="{corner}" fill="{colour}"/>'


def _cut(words: str, most: int) -> str:
    return words if len(words) <= most else f"{words[: most - 1]}…"


def _card_shapes(card: _Card, left: int, top: int, right: int) -> list[str]:
    end = 'text-anchor="end"'
    bar = (right - left - 20) * card.share
    return [
        _box(left, top, right - left, _CARD, 8, _PLATE),
        _box(left + 10, top + _CARD - 3, round(bar, 1), 3, 1.5, card.colour),
        _text(left + 10, top + 17, _cut(card.name, 24), _INK, 13, 'font-weight="600"'),
        _text(left + 10, top + 32, _cut(card.what, 26), _FAINT, 11),
        _text(right - 10, top + 17, card.backend, card.colour, 11, end),
        _text(right - 10, top + 32, card.figures, _FAINT, 11, end),
    ]  # fmt: skip


def _path(wire: _Wire, spine: int) -> str:
    top, bottom = (_MARGIN + _CARD // 2 + place * _ROW for place in (wire.start, wire.end))
    side, bend = spine - wire.column * _COLUMN, _ROW // 2
    route = f"Q{side} {top} {side} {top + bend}V{bottom - bend}Q{side} {bottom} {spine} {bottom}"
    return f'<path d="M{spine} {top}{route}" fill="none" stroke="{_WIRE}" stroke-width="1.6"/>'


def draw_definition(definition: Definition) -> str:
    """Each node with its type. Nothing more is known until the graph is given its inputs."""
    cards = [_Card(each.name, each.sources, each.type) for each in in_order(definition)]
    budget = definition.budget
    return _svg(cards, {f"Latency budget: {milliseconds(budget)}": _INK} if budget else {})


def draw_plan(plan: Plan, seconds: Mapping[str, float]) -> str:
    """Each node with its delay from the input and its time. `seconds` are as in `Cost.nodes`."""
    cards = [_planned_card(plan, row, seconds) for row in plan.rows() if row.backend != "left out"]
    notes = {}
    for index, region in enumerate(plan.regions):
        note = f"#{index + 1} is one {plan.backend_of(region).name} step"
        if total := cost.seconds_of_region(region, seconds):
            note += f": {compute_time(total)} a hop"
        notes[note] = _colour_of(index)
    notes[f"Algorithmic latency: {plan.latency.sum(live=False)}"] = _INK
    return _svg(cards, notes)


def _colour_of(region: int | None) -> str:
    return _FAINT if region is None else _REGIONS[region % len(_REGIONS)]


def _planned_card(plan: Plan, row: NodePlan, seconds: Mapping[str, float]) -> _Card:
    figures, share = f"delay {milliseconds(plan.delay_of(row.name))}", 0.0
    if own := seconds.get(row.name):
        figures, share = f"{figures} · {compute_time(own)}", own / max(seconds.values())
    backend = row.backend + ("" if row.region is None else f" #{row.region + 1}")
    sources, what = plan.nodes[row.name].sources, f"{row.type} · {row.kind}"
    return _Card(row.name, sources, what, _colour_of(row.region), backend, figures, share)


def _svg(cards: Sequence[_Card], notes: Mapping[str, str]) -> str:
    """`notes` are the lines below the nodes, each with its colour."""
    wires = _wires(cards)
    columns = max(wire.column for wire in wires)
    spine, width = _MARGIN + 5 + columns * _COLUMN, _WIDTH + max(columns - 3, 0) * _COLUMN
    parts = [_path(wire, spine) for wire in wires]
    for place, card in enumerate(cards):
        top = _MARGIN + place * _ROW
        parts.append(f'<circle cx="{spine}" cy="{top + _CARD // 2}" r="4.5" fill="{card.colour}"/>')
        parts += _card_shapes(card, spine + 14, top, width - _MARGIN)
    y = _MARGIN + len(cards) * _ROW - 6
    for note, colour in notes.items():
        y += 18
        parts.append(_text(_MARGIN, y, note, colour, 11))
    height = y + _MARGIN
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{_FONT}">'
    return "\n".join([head, _box(0, 0, width, height, 12, _PAPER), *parts, "</svg>\n"])
