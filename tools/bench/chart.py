"""Draws the README's chart: `python -m hopline.tools.bench.chart bench.json docs/speed.svg`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from hopline.tools.bench import Rows

_WAYS = {
    "Hopline": "#4fe0b5",
    "ONNX Runtime": "#7cb7ff",
    "tract": "#f58bd0",
    "eager torch": "#ffb454",
}
_WIDTH, _LEFT, _SPAN, _BAR = 720, 140, 400, 15


def _time(microseconds: float) -> str:
    return f"{microseconds / 1000:.1f} ms" if microseconds >= 1000 else f"{microseconds:.0f} µs"


def chart(rows: Rows) -> str:
    """Bars are speeds, so the longest of each model is its fastest way."""
    live = [row for row in rows if "paced p50 µs" in row and row["way"] in _WAYS]
    title = "Speed of one hop, on one thread (longer is faster)"
    parts, y = [f'<text x="20" y="30" font-size="15" font-weight="600">{title}</text>'], 38
    for model in dict.fromkeys(row["model"] for row in live):
        times = {row["way"]: row["p50 µs"] for row in live if row["model"] == model}
        y += 12
        parts.append(f'<text x="20" y="{y + 11}" font-size="13">{model.partition(",")[0]}</text>')
        for way, time in times.items():
            length, colour = _SPAN * min(times.values()) / time, f'fill="{_WAYS[way]}"'
            parts += [
                f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="{_BAR - 3}" {colour}/>',
                f'<text x="{_LEFT + length + 6:.0f}" y="{y + 10}" {colour}>'
                f"{way}, {_time(time)}</text>",
            ]
            y += _BAR
    size = f'width="{_WIDTH}" height="{y + 16}"'
    style = 'font-family="system-ui, sans-serif" font-size="12" fill="#e9edf5"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, f'<rect {size} rx="12" fill="#12161f"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(chart(json.loads(Path(sys.argv[1]).read_bytes())["hop"]), "utf-8")
