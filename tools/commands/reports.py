"""Writes the JSON files of `--report` and `--trace`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from hopline.engine.timed_feed import Profile
from hopline.media.output_file import OutputFile


def save_json(path: Path | None, content: Any) -> None:
    """The caller has checked, before the run, that it may replace the file."""
    if path:
        OutputFile(path, force=True).write(json.dumps(content, indent=1).encode())


def save_report_and_trace(
    report: Path | None, figures: Any, trace: Path | None, profile: Profile | None
) -> None:
    save_json(report, figures)
    if profile and profile.trace:
        save_json(trace, profile.trace.as_json())
