"""A plan as an SVG picture: a row for each node, and its edges in columns down the side."""

from __future__ import annotations

import html
from dataclasses import dataclass

from hopline.engine.cost import Cost
from hopline.plan.plan import NodePlan, Plan
from hopline.units import milliseconds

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


def _wires(plan: Plan, places: dict[str, int]) -> list[_Wire]:
    """Neighbouring rows join in column 0. Wires from one row may share any other column."""
    links = {
        (places[edge.node], places[name])
        for name in places
        for edge in plan.nodes[name].sources.values()
    }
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


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds >= 0.001 else f"{seconds * 1e6:.0f} µs"


def _work(row: NodePlan, cost: Cost) -> str:
    if row.region is None:
        return _time(cost.stages[row.name]) if row.name in cost.stages else ""
    count = row.multiply_adds
    if count >= 10**6:
        return f"{count / 1e6:.1f}M MAC"
    return f"{count / 1000:.0f}k MAC" if count >= 1000 else f"{count} MAC"


def _colour(row: NodePlan) -> str:
    return _FAINT if row.region is None else _REGIONS[row.region % len(_REGIONS)]


def _card(
    row: NodePlan, delay: str, work: str, left: int, top: int, right: int, share: float
) -> list[str]:
    end = 'text-anchor="end"'
    backend = row.backend + ("" if row.region is None else f" #{row.region + 1}")
    bar = (right - left - 20) * share
    return [
        _box(left, top, right - left, _CARD, 8, _PLATE),
        _box(left + 10, top + _CARD - 3, round(bar, 1), 3, 1.5, _colour(row)),
        _text(left + 10, top + 17, _cut(row.name, 24), _INK, 13, 'font-weight="600"'),
        _text(left + 10, top + 32, _cut(f"{row.type} · {row.kind}", 26), _FAINT, 11),
        _text(right - 10, top + 17, backend if work else "", _colour(row), 11, end),
        _text(right - 10, top + 32, " · ".join(filter(None, (delay, work))), _FAINT, 11, end),
    ]  # fmt: skip


def _path(wire: _Wire, spine: int) -> str:
    top, bottom = (_MARGIN + _CARD // 2 + place * _ROW for place in (wire.start, wire.end))
    side, bend = spine - wire.column * _COLUMN, _ROW // 2
    route = f"Q{side} {top} {side} {top + bend}V{bottom - bend}Q{side} {bottom} {spine} {bottom}"
    return f'<path d="M{spine} {top}{route}" fill="none" stroke="{_WIRE}" stroke-width="1.6"/>'


def draw(plan: Plan, cost: Cost) -> str:
    """Each node shows its delay from the input, and a hop's multiply-adds or, if host, its time."""
    rows = [row for row in plan.rows() if row.backend != "left out"]
    wires = _wires(plan, {row.name: place for place, row in enumerate(rows)})
    columns = max(wire.column for wire in wires)
    spine, width = _MARGIN + 5 + columns * _COLUMN, _WIDTH + max(columns - 3, 0) * _COLUMN
    parts, most_work = [_path(wire, spine) for wire in wires], max(r.multiply_adds for r in rows)
    for place, row in enumerate(rows):
        top = _MARGIN + place * _ROW
        parts.append(
            f'<circle cx="{spine}" cy="{top + _CARD // 2}" r="4.5" fill="{_colour(row)}"/>'
        )
        delay = f"delay {milliseconds(plan.delay_of(row.name))}"
        share = row.multiply_adds / (most_work or 1)
        parts += _card(row, delay, _work(row, cost), spine + 14, top, width - _MARGIN, share)
    y = _MARGIN + len(rows) * _ROW + 12
    for index, region in enumerate(plan.regions):
        seconds = sum(cost.stages.get(bound.name, 0) for bound in region.nodes)
        note = f"#{index + 1} is one {plan.backend_of(region).name} step: {_time(seconds)} a hop"
        parts.append(_text(_MARGIN, y, note, _REGIONS[index % len(_REGIONS)], 11))
        y += 18
    latency = f"Algorithmic latency: {plan.latency.sum(live=False)}"
    parts.append(_text(_MARGIN, y, latency, _INK, 11))
    height = y + _MARGIN
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{_FONT}">'
    return "\n".join([head, _box(0, 0, width, height, 12, _PAPER), *parts, "</svg>\n"])
