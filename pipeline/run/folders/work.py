"""Does one job, in a worker process. Doing it twice, or being killed half way, does no harm."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError, HoplineWarning
from hopline.files import publish
from hopline.media.formats import Encoding
from hopline.media.output_file import OutputFile
from hopline.run.files import run_files
from hopline.run.folders.finding import RECEIPTS
from hopline.run.folders.jobs import Job
from hopline.run.folders.receipt import Receipt
from hopline.run.recipe import Recipe

_graphs: dict[str, Graph] = {}  # the last one, with the plans that it has made


@dataclass(frozen=True)
class Order:
    """All that a batch's jobs share."""

    recipe: Recipe
    method: str
    force: bool
    seconds: float | None
    track: int | None
    encoding: Encoding
    start: float


@dataclass(frozen=True)
class Outcome:
    """What became of one job."""

    name: str
    status: str
    """written, skipped or failed."""
    seconds: float = 0
    messages: list[str] = field(default_factory=list)
    damaged: bool = False
    """Whether only a part of the input could be read."""


def failure(job: Job, problem: object) -> Outcome:
    return Outcome(job.name, "failed", messages=[" ".join(str(problem).split())])


def _graph(order: Order) -> Graph:
    if order.method not in _graphs:
        _graphs.clear()
        _graphs[order.method] = order.recipe.graph()
    return _graphs[order.method]


def _drafts_of(job: Job) -> Path:
    """Inside each output's folder."""
    return Path(RECEIPTS, f"{Receipt.name_for(job)}.part")


def clear_drafts(job: Job) -> None:
    """Those of this attempt, and of any that was killed."""
    for path in job.outputs.values():
        shutil.rmtree(path.parent / _drafts_of(job), ignore_errors=True)


def _make(order: Order, job: Job, receipt: Receipt) -> Outcome:
    attempt = _drafts_of(job) / secrets.token_hex(4)
    drafts = {port: path.parent / attempt / path.name for port, path in job.outputs.items()}
    for draft in drafts.values():
        # It is private, as the file that a draft will replace may be.
        draft.parent.mkdir(0o700, parents=True, exist_ok=True)
    finals = {
        drafts[port]: OutputFile.place(path, force=True) for port, path in job.outputs.items()
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HoplineWarning)
        figures = run_files(
            _graph(order), job.sources, {port: str(draft) for port, draft in drafts.items()},
            order.recipe.backend, False, order.seconds, order.track, order.encoding, order.start,
            threads=order.recipe.threads,
        )  # fmt: skip
    said = (str(each.message) for each in caught if each.category is HoplineWarning)
    notes = [text.replace(f"{attempt}{os.sep}", "") for text in dict.fromkeys(said)]
    copies = [] if order.force else receipt.keep_earlier_results()
    is_damaged = bool(figures["damaged"])
    receipt.write(drafts, notes, is_damaged, order.force)
    notes += [f"it has changed, and its earlier result is kept as {copy}" for copy in copies]
    for draft, final in finals.items():
        publish(draft, final)
    return Outcome(job.name, "written", figures["seconds"], notes, is_damaged)


def do(order: Order, job: Job) -> Outcome:
    logging.getLogger("hopline").setLevel(logging.ERROR)
    try:
        receipt = Receipt(job, order.method)
        if receipt.check(order.force):
            outcome = Outcome(job.name, "skipped", 0, receipt.warnings, receipt.is_damaged)
        else:
            outcome = _make(order, job, receipt)
    except HoplineError as error:
        outcome = failure(job, error)
    except OSError as error:
        outcome = failure(job, f"cannot use {error.filename}: {error.strerror}.")
    except Exception as error:
        outcome = failure(job, f"{type(error).__name__}: {error}")
    finally:
        clear_drafts(job)
    return outcome
