"""Scores a graph against clean recordings, through the path that a live stream takes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.graph import Graph
from hopline.nodes.media.reader import read_mono
from hopline.program.value import Array
from hopline.tools.train.corpus import audio_files

RATE = 16000  # that of wide-band PESQ
METRICS = ("pesq", "stoi", "si_sdr")


def si_sdr(clean: Array, heard: Array) -> float:
    clean, heard = (x.astype(np.float64) - x.mean() for x in (clean, heard))
    target = clean * (heard @ clean) / (clean @ clean)
    return float(
        10 * np.log10((target @ target + 1e-20) / (np.square(heard - target).sum() + 1e-20))
    )


def score(clean: Array, heard: Array) -> dict[str, float]:
    try:
        from pesq import pesq
        from pystoi import stoi
    except ImportError:
        raise HoplineError(
            "scoring needs pesq and pystoi.\nInstall them:  pip install pesq pystoi"
        ) from None
    values = (pesq(RATE, clean, heard, "wb"), stoi(clean, heard, RATE), si_sdr(clean, heard))
    return dict(zip(METRICS, map(float, values), strict=True))


def pairs(clean: Path, noisy: Path | None) -> list[tuple[Path, Path]]:
    """Files match by their path inside each folder, whatever their formats."""
    references = {path.relative_to(clean).with_suffix(""): path for path in audio_files(clean)}
    if noisy is None:
        return [(path, path) for path in references.values()]
    found = []
    for path in audio_files(noisy):
        if (name := path.relative_to(noisy).with_suffix("")) not in references:
            raise HoplineError(f"{path} has no partner in {clean}.\nGive each pair one name.")
        found.append((references[name], path))
    return found


def scores(
    graph: Graph, files: list[tuple[Path, Path]], backend: str
) -> Iterator[tuple[dict[str, float], dict[str, float]]]:
    """Those of each input, and of what the graph made of it."""
    if len(graph.inputs) > 1 or len(graph.outputs) > 1:
        raise HoplineError("this graph has several inputs or outputs.\nScore one with one of each.")
    for clean_path, noisy_path in files:
        clean, noisy = read_mono(clean_path, RATE), read_mono(noisy_path, RATE)
        with graph.open(RATE, backend=backend) as stream:
            heard = np.concatenate([stream.push(noisy), stream.flush()], -1)
        if heard.shape != clean.shape:
            raise HoplineError(
                f"{noisy_path} gives {heard.shape} samples, but {clean_path} has {clean.shape}.\n"
                "Scores need aligned mono signals of one length and rate."
            )
        try:
            yield score(clean, noisy), score(clean, heard)
        except (RuntimeError, ValueError) as error:
            raise HoplineError(
                f"cannot score {clean_path}: {error}.\nIt must hold a second of speech."
            ) from error
