"""What a job's outputs were made from. It is kept in the output folder, a file for each job."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError
from hopline.files import create_draft, publish, write_atomically
from hopline.files import digest as file_digest
from hopline.run.folders.finding import RECEIPTS
from hopline.run.folders.jobs import Job

FORMAT_VERSION = 2  # which added "origin" and "damaged"
_SHAPES = {"inputs": dict, "digests": dict, "outputs": dict, "earlier": list, "warnings": list}


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Receipt:
    """The record of what made a job's outputs, by which a later run skips or replaces them."""

    def __init__(self, job: Job, method: str) -> None:
        """`method` is a digest of the graph and of the run's options."""
        self._job, self._method, first = job, method, next(iter(job.outputs.values()))
        self._path = first.parent / RECEIPTS / f"{self.name_for(job)}.json"
        self._kept = self._read()
        self._inputs: dict[str, Any] = {}

    @staticmethod
    def name_for(job: Job) -> str:
        first = next(iter(job.outputs.values()))
        return hashlib.sha256(os.fsencode(first.name)).hexdigest()[:20]

    def _read(self) -> dict[str, Any]:
        """A damaged one vouches for nothing."""
        try:
            kept = json.loads(self._path.read_bytes())
            if kept["version"] > FORMAT_VERSION:
                raise HoplineError(f"{self._path} has format {kept['version']}. Upgrade Hopline.")
            if all(isinstance(kept[key], shape) for key, shape in _SHAPES.items()):
                return dict(kept)
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return {key: shape() for key, shape in _SHAPES.items()}

    @property
    def warnings(self) -> list[str]:
        return [str(each) for each in self._kept["warnings"]]

    @property
    def is_damaged(self) -> bool:
        return bool(self._kept.get("damaged"))

    def _input_digest(self, port: str) -> str:
        """A file whose times have not moved is not read again."""
        path, known = Path(self._job.sources[port]), self._kept["inputs"].get(port)
        stamp = _stamp(path)
        is_same = isinstance(known, list) and known[1:] == stamp
        self._inputs[port] = [known[0] if is_same else file_digest(path), *stamp]
        return str(self._inputs[port][0])

    def _origin(self) -> str:
        """Where the input lies. It is a digest, since output folders are passed on to others.

        The folder's number tells one memory card from the next under the same path.
        """
        path = Path(self._job.sources[self._job.port]).resolve()
        return hashlib.sha256(bytes(path) + b"\0%d" % path.parent.stat().st_ino).hexdigest()

    @property
    def _input_has_changed(self) -> bool:
        port = self._job.port
        return bool(self._kept["digests"].get(port) != self._inputs[port][0])

    def _replaceable(self, force: bool) -> dict[str, str]:
        """The digests of the outputs that are there, and that such a job wrote."""
        outputs, ours = self._job.outputs, [*self._kept["outputs"].values(), *self._kept["earlier"]]
        found = {port: file_digest(path) for port, path in outputs.items() if path.is_file()}
        # Version 1 has no origin, so there only the same content shows the same source.
        is_foreign = self._input_has_changed and self._kept.get("origin") != self._origin()
        for port, digest in found.items():
            if digest not in ours and not force:
                raise HoplineError(
                    f"{outputs[port]} already exists.\nPass force=True to replace it."
                )
            if is_foreign and not force:
                raise HoplineError(
                    f"{outputs[port]} already exists, and was made from another file.\n"
                    "Write to another folder, or pass force=True to replace it."
                )
        return {port: digest for port, digest in found.items() if digest in ours}

    def check(self, force: bool) -> bool:
        """Whether the job is done. Refuses to replace a file that did not come from its input."""
        digests = {port: self._input_digest(port) for port in self._job.sources}
        if force:
            return False
        outputs, found = self._job.outputs, self._replaceable(force)
        return (
            self._kept.get("method") == self._method
            and self._kept["digests"] == digests
            and found.keys() == outputs.keys()
            and found == self._kept["outputs"]
        )

    def keep_earlier_results(self) -> list[Path]:
        """Copies aside the outputs of an input that has changed, and returns the copies.

        Nothing tells an edit from a new recording under an old name, whose predecessor is gone.
        """
        if not self._input_has_changed:
            return []
        copies = {}
        for port, digest in self._replaceable(force=False).items():
            output = self._job.outputs[port]
            copies[output] = output.parent / RECEIPTS / "earlier" / digest[:8] / output.name
        for output, copy in copies.items():
            copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            shutil.copyfile(output, draft := create_draft(copy))
            publish(draft, copy)
        return [*copies.values()]

    def write(
        self, made: dict[str, Path], warnings: list[str], is_damaged: bool, force: bool
    ) -> None:
        """Before the outputs take their names, so that a kill in between leaves both known."""
        content = {
            "version": FORMAT_VERSION,
            "method": self._method,
            "origin": self._origin(),
            "inputs": self._inputs,
            "digests": {port: known[0] for port, known in self._inputs.items()},
            "outputs": {port: file_digest(path) for port, path in made.items()},
            "earlier": [*self._replaceable(force).values()],
            "warnings": warnings,
            "damaged": is_damaged,
        }
        write_atomically(self._path, json.dumps(content).encode())
