"""Graphs that give speech, scored against clean recordings or on real ones that have none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.media.opus import through_opus
from hopline.program.value import Array
from hopline.tools.processor_time import with_processor_seconds
from hopline.tools.recordings import read_mono, resampled, sample_rate
from hopline.tools.scoring import baselines, measures, opinion, peers, transcripts
from hopline.tools.scoring.case import Case
from hopline.tools.train.corpus import audio_files, read_folder
from hopline.tools.train.rooms import in_room, rooms_to_score_in

RATE = 16000  # that of wide-band PESQ
_OPUS_BIT_RATE = 6000
_LOWEST_FULL_BAND_RATE = 22050
# These tasks' models, damage and baselines all work at 16 kHz.
_WIDE_BAND_TASKS = ("postfilter", "widen", "rephase", "vocode", "codec")
# SI-SDR means nothing where the phase is made anew.
_METRICS = {
    "widen": ("pesq", "upper_lsd"),
    **dict.fromkeys(("dereverb", "postfilter", "rephase", "vocode", "codec"), ("pesq", "estoi")),
}
_USUAL_METRICS = ("pesq", "stoi", "si_sdr")


def pairs(clean: Path, noisy: Path | None) -> list[tuple[Path, Path | None]]:
    """Files match by their path inside each folder, whatever their formats."""
    if noisy is None:
        return [(path, None) for path in audio_files(clean)]
    references: dict[Path, Path] = {}
    for path in audio_files(clean):
        first = references.setdefault(path.relative_to(clean).with_suffix(""), path)
        if first != path:
            raise HoplineError(f"{first} and {path} would have one partner.\nTake one of them out.")
    found: list[tuple[Path, Path | None]] = []
    for path in audio_files(noisy):
        if (name := path.relative_to(noisy).with_suffix("")) not in references:
            raise HoplineError(f"{path} has no partner in {clean}.\nGive each pair one name.")
        found.append((references[name], path))
    return found


def read_partner(damaged: Path, rate: int, clean: Path, length: int) -> Array:
    """`length` is that of the clean recording."""
    signal = read_mono(damaged, rate)
    if len(signal) != length:
        raise HoplineError(
            f"{damaged} has {len(signal)} samples, but {clean} has {length}.\n"
            "Scores need aligned signals of one length."
        )
    return signal


def _own_rate(path: Path) -> int:
    """The file's, but at least the 16 kHz that the scores need."""
    return max(sample_rate(path), RATE)


def _damage(
    task: str | None, rooms: Path | None, white_noise_db: float | None
) -> Callable[[Array], Array]:
    """What makes the graph's input from clean speech, where no damaged files are given."""
    if white_noise_db is not None:
        rng, share = np.random.default_rng(0), 10 ** (-white_noise_db / 20)
        return lambda clean: clean + share * clean.std() * rng.standard_normal(len(clean), "f")
    if rooms:
        turns = itertools.cycle(rooms_to_score_in(read_folder(rooms, RATE)))

        def reverberant(clean: Array) -> Array:
            wet = in_room(clean, next(turns))
            return np.asarray(wet * (clean.std() / wet.std()), np.float32)

        return reverberant
    if task == "postfilter":
        return lambda clean: through_opus(clean, RATE, _OPUS_BIT_RATE)
    if task == "widen":
        return lambda clean: resampled(resampled(clean, RATE, 8000), 8000, RATE)[: len(clean)]
    return lambda clean: clean


def _baselines(task: str | None, clean: Sequence[Path]) -> dict[str, Callable[[Array], Array]]:
    if task == "widen":
        tuned_on = [read_mono(path, RATE) for path in clean[:50]]
        return {"spectral folding": baselines.tuned_folding(tuned_on)}
    if task in ("rephase", "vocode"):
        return {"causal Griffin-Lim": lambda x: baselines.griffin_lim(x, task == "vocode")}
    return {}


def _against_clean(clean: Array, heard: Array, rate: int, task: str | None) -> dict[str, float]:
    require_extra("eval", "scoring speech", "pesq", "pystoi")
    from pesq import pesq
    from pystoi import stoi

    wanted, found = resampled(clean, rate, RATE), resampled(heard, rate, RATE)
    metrics: dict[str, Callable[[], float]] = {
        "pesq": lambda: pesq(RATE, wanted, found, "wb"),
        "stoi": lambda: stoi(wanted, found, RATE),
        "estoi": lambda: stoi(wanted, found, RATE, extended=True),
        "si_sdr": lambda: measures.si_sdr(clean, heard),
        "upper_lsd": lambda: baselines.upper_distance(wanted, found),
    }
    scores = {name: float(metrics[name]()) for name in _METRICS.get(task or "", _USUAL_METRICS)}
    if "si_sdr" in scores and rate >= _LOWEST_FULL_BAND_RATE:
        scores["top_si_sdr"] = measures.top_band_si_sdr(clean, heard, rate)
    return scores


def _changes(reference: Array, heard: Array, rate: int) -> dict[str, float]:
    octaves = measures.octave_changes(reference, heard, rate)
    return {
        "level": measures.level_change(reference, heard),
        **{f"octave_{centre}": change for centre, change in octaves.items()},
    }


class Scorer:
    """Streams recordings through one graph and its peers, and scores all that comes out."""

    def __init__(
        self, graph: Graph, task: str | None, backend: str, peer_names: Sequence[str], quick: bool
    ) -> None:
        """`quick` leaves out the scores that take a neural network: DNSMOS and word errors."""
        self._graph, self._task, self._backend, self._quick = graph, task, backend, quick
        self._systems = {name: peers.denoiser(name) for name in peer_names}
        self._systems["output"] = self._streamed
        self._transcriber: transcripts.Transcriber | None = None

    def against_clean(
        self, clean: Path, noisy: Path | None, rooms: Path | None, white_noise_db: float | None
    ) -> Iterator[Case]:
        files, said = pairs(clean, noisy), self._transcripts(clean)
        damage = _damage(self._task, rooms, white_noise_db)
        makers = _baselines(self._task, [path for path, _ in files])
        for path, damaged in files:
            rate = RATE if rooms or self._task in _WIDE_BAND_TASKS else _own_rate(path)
            reference = read_mono(path, rate)
            if damaged:
                given = read_partner(damaged, rate, path, len(reference))
            else:
                given = damage(reference)
            versions = {"input": given} | {name: make(given) for name, make in makers.items()}
            yield self._case(path, clean, versions, rate, said, reference)

    def without_reference(self, folder: Path) -> Iterator[Case]:
        """The changes in level are then those from the input."""
        files, said = audio_files(folder), self._transcripts(folder)
        for path in files:
            rate = _own_rate(path)
            yield self._case(path, folder, {"input": read_mono(path, rate)}, rate, said, None)

    def _transcripts(self, folder: Path) -> dict[Path, str]:
        if self._quick or not (folder / transcripts.FILE_NAME).exists():
            return {}
        return transcripts.read_transcripts(folder)

    def _streamed(self, signal: Array, rate: int) -> tuple[Array, float]:
        with self._graph.open(rate, backend=self._backend) as stream:
            heard, seconds = with_processor_seconds(
                lambda: np.concatenate([stream.push(signal), stream.flush()], -1)
            )
        if heard.shape != signal.shape:
            raise HoplineError(
                f"this graph turns {signal.shape} samples into {heard.shape}.\n"
                "Scores need a mono output of the input's length and rate."
            )
        return heard, seconds

    def _case(
        self,
        path: Path,
        folder: Path,
        versions: dict[str, Array],
        rate: int,
        said: dict[Path, str],
        clean: Array | None,
    ) -> Case:
        given = versions["input"]
        if not given.any():
            raise HoplineError(f"{path} is silent.\nTake it out of the folder.")
        seconds = len(given) / rate
        case = Case(str(path.relative_to(folder)), {}, {}, rate, {"processor": seconds})
        shares_of_a_core = {}
        for name, system in self._systems.items():
            versions[name], spent = system(given, rate)
            shares_of_a_core[name] = 100 * spent / seconds
        for name, heard in versions.items():
            scores = case.scores[name] = {}
            if clean is not None:
                try:
                    scores |= _against_clean(clean, heard, rate, self._task)
                except (RuntimeError, ValueError) as error:
                    raise HoplineError(
                        f"cannot score {path}: {error}.\nIt must hold a second of speech."
                    ) from error
            scores |= _changes(given if clean is None else clean, heard, rate)
            if not self._quick:
                scores |= opinion.dnsmos(heard, rate)
            if name in shares_of_a_core:
                scores["processor"] = shares_of_a_core[name]
        if path in said:
            self._add_word_errors(case, versions, rate, said[path])
        case.samples = versions if clean is None else {"reference": clean} | versions
        return case

    def _add_word_errors(
        self, case: Case, versions: dict[str, Array], rate: int, words: str
    ) -> None:
        """Baselines are left out, since each version takes Whisper seconds."""
        self._transcriber = self._transcriber or transcripts.Transcriber()
        for name in ("input", *self._systems):
            errors, count = transcripts.word_errors(words, self._transcriber(versions[name], rate))
            case.weights["wer"] = max(count, 1)
            case.scores[name]["wer"] = 100 * errors / case.weights["wer"]
