"""A language model's tokens a second, beside its peers and the floor, and what int8 costs it."""

from __future__ import annotations

import importlib
import importlib.util
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import hopline
from hopline.errors import RunError
from hopline.models import hub
from hopline.threads import one_thread
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.bench.material import converted_for_ctranslate2
from hopline.tools.bench.race import floor
from hopline.tools.bench.timing import median_seconds

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
_PROMPT, _NEW, _ROUNDS = 64, 32, 3
_BACKENDS = {"fp32": "native", "int8": "native+int8"}
# Python's own manual is English that every installation has.
_TOPICS = ("objects", "execmodel", "exceptions", "import")

Way = Callable[[list[int], Callable[[int], object]], object]
"""Generates `_NEW` greedy tokens after a prompt, and hands over each as it comes."""


def _handing(tokens: Iterable[int], hand: Callable[[int], object]) -> None:
    for token in tokens:
        hand(token)


def ours(generate: hopline.Generator) -> Way:
    def way(prompt: list[int], hand: Callable[[int], object]) -> None:
        generate.reset()  # or it would not read the prompt again
        _handing(generate(prompt, _NEW, stop=()), hand)

    return way


def with_transformers(model: Any) -> Way:
    class Streamer:
        def __init__(self, hand: Callable[[int], object]) -> None:
            # It is given the prompt first, as a batch.
            self.put = lambda ids: ids.ndim == 1 and hand(int(ids))
            self.end = lambda: None

    return lambda prompt, hand: model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
        max_new_tokens=_NEW,
        do_sample=False,
        eos_token_id=None,
        streamer=Streamer(hand),
    )


def with_ctranslate2(tokeniser: Any, precision: str) -> Way:
    kind = {"fp32": "float32", "int8": "int8"}[precision]
    peer = importlib.import_module("ctranslate2")
    model = peer.Generator(
        converted_for_ctranslate2(MODEL).name, compute_type=kind, intra_threads=1
    )

    def way(prompt: list[int], hand: Callable[[int], object]) -> None:
        words = tokeniser.convert_ids_to_tokens(prompt)
        steps = model.generate_tokens(words, max_length=_NEW, end_token=[])
        _handing((step.token_id for step in steps), hand)

    return way


def _timed(way: Way, prompt: list[int]) -> tuple[list[int], float, list[float]]:
    """The tokens, the seconds until the first, and those between the others."""
    tokens, times = [], [time.perf_counter()]

    def note(token: int) -> None:
        times.append(time.perf_counter())
        tokens.append(token)

    way(prompt, note)
    first, *gaps = np.diff(times).tolist()
    return tokens, first, gaps


def race(ways: dict[tuple[str, str], Way], prompt: list[int], rounds: int = _ROUNDS) -> Rows:
    """By name and precision. All in fp32 must give the tokens of the first."""
    runs = [{key: _timed(way, prompt) for key, way in ways.items()} for _ in range(rounds)]
    rows: Rows = []
    wanted = next(iter(runs[0].values()))[0]
    for key in ways:
        tokens, firsts, gaps = zip(*(run[key] for run in runs), strict=True)
        if key[1] == "fp32" and any(each != wanted for each in tokens):
            raise RunError(f"{key[0]} gives other tokens, so its time means nothing.")
        same = int(np.cumprod(np.equal(tokens[0], wanted)).sum())
        rows.append(
            {
                "way": key[0],
                "precision": key[1],
                "tokens a second": float(1 / np.median(gaps)),
                "first token, ms": float(1000 * np.median(firsts)),
                "note": f"the first {same} of {len(wanted)} tokens agree",
            }
        )
    return rows


def floors(weight_bytes: int) -> Iterator[dict[str, Any]]:
    """Each token must read every weight once. In this model 16 bits hold each one exactly."""
    for precision, size in (("fp32", weight_bytes // 2), ("int8", weight_bytes // 4)):
        speed = 1 / median_seconds(floor.reading(size), _NEW)
        note = f"reads {size / 1e6:.0f} MB"
        yield {"way": "floor", "precision": precision, "tokens a second": speed, "note": note}


def perplexity(generate: hopline.Generator, texts: list[list[int]], piece: int) -> float:
    """The texts are fed `piece` tokens at a time."""
    losses = []
    for text in texts:
        generate.reset()
        parts = np.split(text[:-1], range(piece, len(text) - 1, piece))
        logits = torch.from_numpy(np.concatenate([generate.feed(part)[0] for part in parts]))
        losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(text[1:]))))
    return math.exp(np.mean(losses))


def load() -> tuple[Any, Any, list[list[int]]]:
    """The model, its tokeniser, and some texts that fill the context."""
    transformers, folder = hub.transformers(), hub.fetch(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder)
    prose = (" ".join(topics[name].split()[8:]) for name in _TOPICS)
    return model, tokeniser, [tokeniser.encode(text)[:CONTEXT] for text in prose]


def run() -> Rows:
    model, tokeniser, texts = load()
    with warnings.catch_warnings(action="ignore"):
        generators = {x: hopline.generator(model, CONTEXT, name) for x, name in _BACKENDS.items()}
    ways = {("transformers", "fp32"): with_transformers(model)}
    ways |= {("Hopline", precision): ours(each) for precision, each in generators.items()}
    absent: Rows = []
    with one_thread():
        if importlib.util.find_spec("ctranslate2"):
            ways |= {("CTranslate2", x): with_ctranslate2(tokeniser, x) for x in _BACKENDS}
        else:
            absent.append({"way": "CTranslate2", "note": NOT_INSTALLED})
        rows = race(ways, texts[0][:_PROMPT])
    rows += floors(generators["fp32"].decoder.programs.step.program.weight_bytes)
    for row in (row for row in rows if row["way"] == "Hopline"):
        # A low precision may round otherwise at another hop, so it is scored as it generates.
        piece = CONTEXT if row["precision"] == "fp32" else 1
        row["perplexity"] = perplexity(generators[row["precision"]], texts, piece)
    return sorted(rows, key=lambda row: row["precision"]) + absent
