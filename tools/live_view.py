"""The terminal during a live run: meters, timing, and keys for the live parameters."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hopline.engine.controls import Controls
from hopline.live.session import Session
from hopline.media.targets import TERMINAL
from hopline.run.live import LiveRun

_QUIETEST_DB = -60
_ARROWS = {"\x1b[A": "+", "\x1b[C": "+", "\x1b[B": "-", "\x1b[D": "-", "=": "+"}


def latency_sum(report: dict[str, Any]) -> str:
    latency, lines = report["latency_ms"], []
    if "end_to_end" in latency:
        terms = ("device_in", "algorithmic", "buffering", "compute", "device_out")
        parts = " + ".join(f"{latency[term]:.1f} {term.replace('_', ' ')}" for term in terms)
        lines.append(f"{parts} = {latency['end_to_end']:.1f} ms")
    if "video" in report:
        lines.append(f"{report['video']['latency_ms']:.1f} ms for a frame")
    return f"Latency: {', and '.join(lines)}"


def frame_counts(video: dict[str, Any]) -> str:
    words = "{frames} frames, {dropped_frames} dropped, {fps:.1f} a second".format(**video)
    latency = video["measured_latency_ms"]
    return f"{words}, {latency['p50']:.0f} ms from in to out" if latency else words


@contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """Gives a function that returns what was typed since it was last called."""
    if not sys.stdin.isatty():
        yield lambda: ""
    elif sys.platform == "win32":
        import msvcrt

        yield lambda: msvcrt.getwch() if msvcrt.kbhit() else ""
    else:
        import select
        import termios
        import tty

        def typed() -> str:
            is_waiting, _, _ = select.select([0], [], [], 0)
            return os.read(0, 64).decode(errors="ignore") if is_waiting else ""

        before = termios.tcgetattr(0)
        tty.setcbreak(0)
        try:
            yield typed
        finally:
            termios.tcsetattr(0, termios.TCSADRAIN, before)


class Knobs:
    """Tab picks a parameter, + and - move it, and b flips the first switch."""

    def __init__(self, controls: Controls) -> None:
        self._controls, self._picked = controls, 0
        schemas = {name: controls.schema(name) for name in controls.names}
        self._schemas = {name: x for name, x in schemas.items() if x.get("type") != "string"}
        self._switches = [
            name for name, schema in self._schemas.items() if schema.get("type") == "boolean"
        ]

    def press(self, typed: str) -> None:
        if not self._schemas:
            return
        for sequence, key in _ARROWS.items():
            typed = typed.replace(sequence, key)
        for key in typed:
            if key == "\t":
                self._picked = (self._picked + 1) % len(self._schemas)
            elif key == "b" and self._switches:
                self._controls.set(self._switches[0], not self._controls.get(self._switches[0]))
            elif key in "+-":
                self._turn(list(self._schemas)[self._picked], 1 if key == "+" else -1)

    def _turn(self, name: str, direction: int) -> None:
        schema = self._schemas[name]
        low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
        if name in self._switches:
            low, high = 0, 1
        step = 0.05 if high - low <= 2 and schema.get("type") == "number" else 1
        turned = round(self._controls.get(name) + direction * step, 6)
        self._controls.set(name, min(max(turned, low), high))

    def line(self) -> Text:
        line = Text()
        for index, name in enumerate(self._schemas):
            value = self._controls.get(name)
            shown = ("on" if value else "off") if name in self._switches else f"{value:g}"
            line.append(f"{name} {shown}", "reverse" if index == self._picked else "").append("   ")
        return line


def _meter(peak: float) -> tuple[ProgressBar, str]:
    db = 20 * math.log10(peak) if peak > 1e-6 else -120.0
    colour = "red" if db > -1 else "green"
    bar = ProgressBar(
        -_QUIETEST_DB, max(db - _QUIETEST_DB, 0), 40, complete_style=colour, finished_style="red"
    )
    return bar, f"{db:4.0f} dB"


def _sound_rows(grid: Table, session: Session) -> None:
    figures, report = session.figures, session.report()
    peaks = figures.input_peak, figures.output_peak
    figures.input_peak = figures.output_peak = 0  # so that the next reading has only newer sound
    hop: dict[str, Any] = report["hop_ms"]
    for side, peak in zip(("in", "out"), peaks, strict=True):
        meter = Table.grid(padding=(0, 1))
        meter.add_row(*_meter(peak))
        grid.add_row(side, meter)
    grid.add_row(
        "hop",
        "p50 {p50:.2f}  p99 {p99:.2f}  max {max:.2f}  of {allowed:.2f} ms".format(**hop),
    )
    counts = "{seconds:.0f} s   late hops {late_hops}   dropouts {dropouts}   "
    counts += "solver steps {solver_steps}   drift {drift_ppm:+.0f} ppm"
    grid.add_row("run", counts.format(**report))


def _panel(run: LiveRun, knobs: Knobs) -> Table:
    grid = Table.grid(padding=(0, 2))
    if run.sound:
        _sound_rows(grid, run.sound.session)
    if run.pictures:
        video = run.pictures.report()
        times = "p50 {p50:.1f}  p99 {p99:.1f}  max {max:.1f} ms".format(**video["frame_ms"])
        grid.add_row("frame", f"{times}   {frame_counts(video)}")
    grid.add_row("set", knobs.line())
    grid.add_row("", Text("Tab picks, + and - change, b bypasses, q stops", "dim"))
    return grid


def watch(run: LiveRun) -> None:
    """Returns when the run ends, or on q."""
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal or TERMINAL in run.sinks.values():  # events need the screen
        run.wait()
        return
    knobs = Knobs(run.controls)
    with _keys() as typed, Live(console=console, auto_refresh=False, redirect_stdout=False) as view:
        while not run.wait(0.1) and "q" not in (keys := typed()):
            knobs.press(keys)
            view.update(_panel(run, knobs), refresh=True)
