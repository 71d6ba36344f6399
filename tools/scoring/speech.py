"""Speech, against its clean recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.media.opus import through_opus
from hopline.media.reader import read_mono, resampled
from hopline.program.value import Array
from hopline.tools.scoring import baselines
from hopline.tools.scoring.case import Case
from hopline.tools.train.corpus import audio_files, read_folder
from hopline.tools.train.corruptions import in_room, split_rooms

RATE = 16000  # that of wide-band PESQ
_OPUS_BIT_RATE = 6000


def si_sdr(clean: Array, heard: Array) -> float:
    clean, heard = (x.astype(np.float64) - x.mean() for x in (clean, heard))
    target = clean * (heard @ clean) / (clean @ clean)
    return float(
        10 * np.log10((target @ target + 1e-20) / (np.square(heard - target).sum() + 1e-20))
    )


def _score(clean: Array, heard: Array, task: str | None) -> dict[str, float]:
    require_extra("eval", "scoring speech", "pesq", "pystoi")
    from pesq import pesq
    from pystoi import stoi

    measures: dict[str, Callable[[], float]] = {
        "pesq": lambda: pesq(RATE, clean, heard, "wb"),
        "stoi": lambda: stoi(clean, heard, RATE),
        "estoi": lambda: stoi(clean, heard, RATE, extended=True),
        "si_sdr": lambda: si_sdr(clean, heard),
        "upper_lsd": lambda: baselines.upper_distance(clean, heard),
    }
    # SI-SDR means nothing where the phase is made anew.
    names = {
        "widen": ("pesq", "upper_lsd"),
        **dict.fromkeys(
            ("dereverb", "postfilter", "rephase", "vocode", "codec"), ("pesq", "estoi")
        ),
    }.get(task or "", ("pesq", "stoi", "si_sdr"))
    return {name: float(measures[name]()) for name in names}


def pairs(clean: Path, noisy: Path | None) -> list[tuple[Path, Path | None]]:
    """Files match by their path inside each folder, whatever their formats."""
    references = {path.relative_to(clean).with_suffix(""): path for path in audio_files(clean)}
    if noisy is None:
        return [(path, None) for path in references.values()]
    found: list[tuple[Path, Path | None]] = []
    for path in audio_files(noisy):
        if (name := path.relative_to(noisy).with_suffix("")) not in references:
            raise HoplineError(f"{path} has no partner in {clean}.\nGive each pair one name.")
        found.append((references[name], path))
    return found


def _damage(task: str | None, rooms: Path | None) -> Callable[[Array], Array]:
    if rooms:
        responses = read_folder(rooms, RATE)
        turns = itertools.cycle(split_rooms(responses)[1] or responses)

        def reverberant(clean: Array) -> Array:
            wet = in_room(clean, next(turns))
            return np.asarray(wet * (clean.std() / wet.std()), np.float32)

        return reverberant
    if task == "postfilter":
        return lambda clean: through_opus(clean, RATE, _OPUS_BIT_RATE)
    if task == "widen":
        return lambda clean: resampled(resampled(clean, RATE, 8000), 8000, RATE)[: len(clean)]
    return lambda clean: clean


def cases(
    graph: Graph,
    task: str | None,
    clean: Path,
    noisy: Path | None,
    rooms: Path | None,
    backend: str,
) -> Iterator[Case]:
    files, damage = pairs(clean, noisy), _damage(task, rooms)
    baseline = {}
    if task == "widen":
        tuned_on = [read_mono(path, RATE) for path, _ in files[:50]]
        baseline["spectral folding"] = baselines.tuned_folding(tuned_on)
    elif task in ("rephase", "vocode"):
        baseline["causal Griffin-Lim"] = lambda x: baselines.griffin_lim(x, task == "vocode")
    for path, damaged in files:
        reference = read_mono(path, RATE)
        given = read_mono(damaged, RATE) if damaged else damage(reference)
        with graph.open(RATE, backend=backend) as stream:
            heard = np.concatenate([stream.push(given), stream.flush()], -1)
        if heard.shape != reference.shape:
            raise HoplineError(
                f"{damaged or path} gives {heard.shape} samples, "
                f"but {path} has {reference.shape}.\n"
                "Scores need aligned mono signals of one length and rate."
            )
        versions = (
            {"input": given} | {n: make(given) for n, make in baseline.items()} | {"output": heard}
        )
        try:
            scores = {name: _score(reference, x, task) for name, x in versions.items()}
        except (RuntimeError, ValueError) as error:
            raise HoplineError(
                f"cannot score {path}: {error}.\nIt must hold a second of speech."
            ) from error
        yield Case(str(path.relative_to(clean)), scores, {"reference": reference} | versions, RATE)
