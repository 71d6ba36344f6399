"""A plan as an SVG picture: a row for each node, and its edges in lanes down the side."""

from __future__ import annotations

import html
from dataclasses import dataclass

from hopline.engine.cost import Cost
from hopline.plan.plan import NodePlan, Plan
from hopline.units import milliseconds

_WIDTH, _ROW, _LANE, _MARGIN, _CARD = 400, 47, 11, 14, 40
_PAPER, _PLATE, _INK, _FAINT, _WIRE = "#12161f", "#1b2130", "#e9edf5", "#98a3b8", "#56617a"
_REGIONS = ("#4fe0b5", "#ffb454", "#7cb7ff", "#f58bd0")
_FONT = "system-ui, -apple-system, 'Segoe UI', sans-serif"


@dataclass(frozen=True)
class _Wire:
    start: int
    end: int
    lane: int


def _wires(plan: Plan, places: dict[str, int]) -> list[_Wire]:
    """Neighbours join in lane 0. Others take the first lane that is free or already theirs."""
    links = {
        (places[edge.node], places[name])
        for name in places
        for edge in plan.nodes[name].sources.values()
    }
    wires, lanes = [], list[tuple[int, int]]()  # the source in each lane, and where it ends
    for start, end in sorted(links, key=lambda link: (link[0], -link[1])):
        lane = 0
        if end > start + 1:
            free = (i for i, (owner, last) in enumerate(lanes) if owner == start or last < start)
            index = next(free, len(lanes))
            lanes[index : index + 1] = [(start, max([end, *(x for _, x in lanes[index:][:1])]))]
            lane = index + 1
        wires.append(_Wire(start, end, lane))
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
    short = (
        f"{count / 1e6:.1f}M"
        if count >= 10**6
        else f"{count / 1000:.0f}k"
        if count >= 1000
        else count
    )
    return f"{short} MAC"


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
    side, bend = spine - wire.lane * _LANE, _ROW // 2
    route = f"Q{side} {top} {side} {top + bend}V{bottom - bend}Q{side} {bottom} {spine} {bottom}"
    return f'<path d="M{spine} {top}{route}" fill="none" stroke="{_WIRE}" stroke-width="1.6"/>'


def draw(plan: Plan, cost: Cost) -> str:
    """Delays count from the input. Work is for one hop: counted where compiled, else timed."""
    rows = [row for row in plan.rows() if row.backend != "left out"]
    wires = _wires(plan, {row.name: place for place, row in enumerate(rows)})
    lanes = max(wire.lane for wire in wires)
    spine, width = _MARGIN + 5 + lanes * _LANE, _WIDTH + max(lanes - 3, 0) * _LANE
    parts, most_work = [_path(wire, spine) for wire in wires], max(r.multiply_adds for r in rows)
    for place, row in enumerate(rows):
        top = _MARGIN + place * _ROW
        parts.append(
            f'<circle cx="{spine}" cy="{top + _CARD // 2}" r="4.5" fill="{_colour(row)}"/>'
        )
        delay, share = (
            f"delay {milliseconds(plan.delay_of(row.name))}",
            row.multiply_adds / (most_work or 1),
        )
        parts += _card(row, delay, _work(row, cost), spine + 14, top, width - _MARGIN, share)
    notes = [
        (f"#{index + 1} is one {plan.backend_of(region).name} step: {_time(seconds)} a hop", index)
        for index, region in enumerate(plan.regions)
        for seconds in [sum(cost.stages.get(bound.name, 0) for bound in region.nodes)]
    ]
    y = _MARGIN + len(rows) * _ROW - 6
    for words, index in notes:
        parts.append(_text(_MARGIN, y := y + 18, words, _REGIONS[index % len(_REGIONS)], 11))
    latency = f"Algorithmic latency: {plan.latency.sum(live=False)}"
    parts.append(_text(_MARGIN, y := y + 18, latency, _INK, 11))
    height = y + _MARGIN
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{_FONT}">'
    return "\n".join([head, _box(0, 0, width, height, 12, _PAPER), *parts, "</svg>\n"])
