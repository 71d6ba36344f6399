"""What `hopline run` shows while it works on a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hopline.errors import RunError
from hopline.run.folders.run import run_batch
from hopline.run.folders.work import Order, Outcome
from hopline.run.recipe import Recipe
from hopline.tools import console
from hopline.tools.commands.run_request import RunRequest


def process_folder(
    request: RunRequest, recipe: Recipe, formats: Sequence[str], jobs: int | None, ray: str | None
) -> None:
    options = request.options
    encoding = options.for_encoders()
    order = Order(
        recipe, "", options.force, options.duration, options.track, encoding, options.start
    )
    with console.progress() as show:

        def tell(outcome: Outcome, done: int, total: int) -> None:
            show(f"{done}/{total} files", done, total)
            if not console.is_terminal():
                console.say(f"{done}/{total} {outcome.name}: {outcome.status}")
            if outcome.status != "failed":  # failures are listed at the end
                for message in outcome.messages:
                    console.say(f"warning: {outcome.name}: {message}.")

        figures = run_batch(
            order, request.sources, request.sinks, formats, jobs, ray, request.records, tell
        )
    request.save_records(figures)
    _sum_up(figures)


def _sum_up(figures: Mapping[str, Any]) -> None:
    summary = "Wrote {written} file(s), at {speed:.0f}× real time. Skipped {skipped}, already done."
    if figures["damaged"]:
        summary += " {damaged} damaged, and read only in part."
    if figures["left_out"]:
        summary += " Left out {left_out}."
    console.say(summary.format(**figures))
    if failed := [each for each in figures["files"] if each["status"] == "failed"]:
        listed = "".join(f"\n  {each['name']}: {each['messages'][0]}" for each in failed)
        raise RunError(f"{len(failed)} file(s) failed:{listed}")
