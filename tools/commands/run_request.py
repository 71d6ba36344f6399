"""What one `hopline run` is asked to do, and the files of its `--report` and `--trace`."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hopline.api.graph import Graph
from hopline.engine.timed_feed import Profile
from hopline.media import targets
from hopline.media.output_file import OutputFile
from hopline.run.clashes import refuse_clashes
from hopline.run.folders.jobs import is_folder
from hopline.run.live_options import LiveOptions

Kind = Literal["text", "live", "folder", "files"]


@dataclass(frozen=True)
class RunRequest:
    """All that the four kinds of run share."""

    graph: Graph
    sources: Mapping[str, str]
    sinks: Mapping[str, str]
    options: LiveOptions
    """Those that do not apply to its kind are refused, and so keep their defaults."""
    report: Path | None
    trace: Path | None

    @functools.cached_property
    def kind(self) -> Kind:
        if self.graph.takes_text:
            return "text"
        if any(map(is_folder, self.sources.values())):
            return "folder"
        ends = (*self.sources.values(), *self.sinks.values())
        return "live" if any(map(targets.is_live, ends)) else "files"

    @property
    def records(self) -> list[str]:
        """The files of the report and of the trace."""
        return [str(path) for path in (self.report, self.trace) if path]

    @property
    def _named_outputs(self) -> list[str]:
        """A folder's outputs have names only once its files are found, and are checked then."""
        return [] if self.kind == "folder" else list(self.sinks.values())

    def refuse_clashes(self) -> None:
        taps = [tap.file for tap in self.options.taps]
        refuse_clashes(self.graph, self.sources, self._named_outputs, self.records + taps)

    def refuse_to_replace_files(self) -> None:
        """Before a model is downloaded or compiled, which may take minutes."""
        for sink in self._named_outputs:
            if not (sink in (targets.PIPE, targets.TERMINAL) or targets.is_live(sink)):
                OutputFile.place(sink, self.options.force)
        for path in self.records:
            OutputFile(path, self.options.force).discard()

    def new_profile(self) -> Profile | None:
        """None if nothing needs the nodes' times."""
        return Profile(keeps_trace=bool(self.trace)) if self.records else None

    def save_records(self, figures: Any, profile: Profile | None = None) -> None:
        save_json(self.report, figures)
        if profile and profile.trace:
            save_json(self.trace, profile.trace.as_json())


def save_json(path: Path | None, content: Any) -> None:
    """The caller has checked, before the run, that it may replace the file."""
    if path:
        OutputFile(path, force=True).write(json.dumps(content, indent=1).encode())
