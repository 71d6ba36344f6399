"""Graphs that give events: boundaries of speech, keywords and captions."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.nodes.speech.captions import Captions
from hopline.program.value import Array
from hopline.tools.recordings import read_mono
from hopline.tools.scoring.case import Case
from hopline.tools.scoring.speech import RATE, pairs, read_partner
from hopline.tools.scoring.transcripts import Transcriber, read_transcripts, word_errors
from hopline.tools.train.corpus import audio_files
from hopline.tools.train.words import OTHER, read_words

_SNR_DB, _EDGE_DB, _FRAME = 10, -20, RATE // 100


def _streamed(graph: Graph, signal: Array, backend: str) -> list[Event]:
    with graph.open(RATE, backend=backend) as stream:
        return [*stream.push(signal), *stream.flush()]


def trimmed(speech: Array) -> Array:
    """From the first to the last 10 ms that come within 20 dB of its loud ones."""
    energy = np.square(speech[: len(speech) // _FRAME * _FRAME]).reshape(-1, _FRAME).mean(1)
    sounding = np.flatnonzero(energy > np.percentile(energy, 95) * 10 ** (_EDGE_DB / 10))
    return speech[sounding[0] * _FRAME : (sounding[-1] + 1) * _FRAME]


def _pink_noise(rng: np.random.Generator, length: int) -> Array:
    spectrum = np.fft.rfft(rng.standard_normal(length))
    return np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 100), length)


def boundaries(graph: Graph, clean: Path, noisy: Path | None, backend: str) -> Iterator[Case]:
    """Each utterance is placed in its pair's noise, or in pink noise, 10 dB under it."""
    rng = np.random.default_rng(0)
    for path, noisy_path in pairs(clean, noisy):
        whole = read_mono(path, RATE)
        if len(whole) < _FRAME or not whole.any():
            raise HoplineError(f"{path} is silent.\nTake it out of the folder.")
        speech, lead = trimmed(whole), int(rng.uniform(1, 2) * RATE)
        placed = np.pad(speech, (lead, RATE))
        if noisy_path:
            noise = read_partner(noisy_path, RATE, path, len(whole)) - whole
            if not noise.any():
                raise HoplineError(f"{noisy_path} adds no noise to {path}.\nLeave out --noisy.")
            noise = np.pad(noise, (0, len(placed)), "symmetric")[: len(placed)]
        else:
            noise = _pink_noise(rng, len(placed))
        noise = noise * speech.std() / noise.std() * 10 ** (-_SNR_DB / 20)
        given = (placed + noise).astype(np.float32)
        found = [event for event in _streamed(graph, given, backend) if event.type == "speech_end"]
        # Speech that is not found counts as starting at the very end, and ending at the very start.
        start, end = (found[0].start, found[-1].end) if found else (len(placed) / RATE, 0)
        start_error = 1000 * abs(start - lead / RATE)
        end_error = 1000 * abs(end - (lead + len(speech)) / RATE)
        within = 100 * float(np.mean([start_error <= 100, end_error <= 100]))
        scores = {"start_error": start_error, "end_error": end_error, "within": within}
        yield Case(path.name, {"output": scores}, {"input": given}, RATE)


def keywords(graph: Graph, speech: Path, words: Path, backend: str) -> Iterator[Case]:
    """A clip of a speaker who was kept back is right if it gives its word alone, or for another
    word nothing. Any event in the read speech is a false alarm.
    """
    rng, right = np.random.default_rng(0), []
    for said in read_words(words):
        if not said.is_kept_back:
            continue
        padded = np.pad(said.samples, RATE // 2)
        hiss = 1e-4 * rng.standard_normal(len(padded), np.float32)
        heard = _streamed(graph, padded + hiss, backend)
        wanted = [] if said.word == OTHER else [said.word]
        right.append([event.text for event in heard] == wanted)
    if not right:
        raise HoplineError(f"{words} has too few speakers to keep any back.\nRecord more of them.")
    read = [read_mono(path, RATE) for path in audio_files(speech)]
    hours = sum(map(len, read)) / RATE / 3600
    alarms = sum(len(_streamed(graph, signal, backend)) for signal in read)
    scores = {"accuracy": 100 * float(np.mean(right)), "false_alarms": alarms / hours}
    yield Case(f"{len(right)} clips, {60 * hours:.1f} minutes", {"output": scores}, {}, RATE)


def captions(graph: Graph, folder: Path, backend: str) -> Iterator[Case]:
    """Beside the same model offline: transformers' own `generate`, on each whole file."""
    said = read_transcripts(folder)
    nodes = (declared.node for declared in graph.definition.nodes.values())
    node = next(each for each in nodes if isinstance(each, Captions))
    transcribe = Transcriber(node.model, node.language)
    counts: dict[str, list[tuple[int, int]]] = {"offline": [], "output": []}
    for path, wanted in said.items():
        signal = read_mono(path, RATE)
        ours = (event.text for event in _streamed(graph, signal, backend) if event.type == "final")
        counts["offline"].append(word_errors(wanted, transcribe(signal, RATE)))
        counts["output"].append(word_errors(wanted, " ".join(ours)))
    scores = {
        name: {"wer": float(100 * np.divide(*np.sum(each, 0)))} for name, each in counts.items()
    }
    yield Case(f"{len(counts['output'])} files", scores, {}, RATE)
