"""Turns a phrase into the numbers that a voice takes, and finds its words among them."""

from __future__ import annotations

import itertools
import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from hopline.models.voice import espeak
from hopline.models.voice.config import END, GAP, START, VoiceConfig
from hopline.models.voice.phrases import CLAUSE_MARKS, CLOSERS, SENTENCE_MARKS, UNSPACED_MARKS
from hopline.models.voice.wording import as_said

_MARKS = SENTENCE_MARKS | CLAUSE_MARKS
_BETWEEN_WORDS = {" ", *_MARKS.values()}
_DASH = re.compile(r"(?<=[^\s,;:-])(?: [-–] | ?(?:—|--) ?)(?=[^\s\d-])")  # in any way of typing it
# A mark inside a word, as in "1,000" or "10:30", ends no clause.
_CLAUSE = re.compile(
    rf".*?(?:[{''.join(CLAUSE_MARKS)}][{re.escape(CLOSERS)}]* |[{UNSPACED_MARKS}]|.$)"
)


@dataclass(frozen=True)
class Pronunciation:
    """One phrase, as a voice's model takes it."""

    ids: list[int]
    words: list[tuple[str, int, int]]
    """Each as it was written, with the index of its first id and that after its last."""
    unknown: set[str]
    """Phonemes or letters that the voice has no number for, and that were left out."""


def pronounce(phrase: str, config: VoiceConfig) -> Pronunciation:
    """It has no words if there is nothing to say, as in a row of dashes."""
    words = phrase.split()
    whole, *alone = (
        [new for old in unicodedata.normalize("NFD", x) for new in config.phoneme_map.get(old, old)]
        for x in _transcribed(words, config)
    )
    numbers = config.phoneme_id_map
    unknown = {symbol for symbol in whole if symbol not in numbers and symbol.isalnum()}
    known = numbers.keys() - {START, GAP, END}
    symbols = [symbol for symbol in whole if symbol in known]
    groups = [numbers[symbol] + numbers[GAP] for symbol in (START, *symbols)]
    ids = [*itertools.chain(*groups), *numbers[END]]
    firsts = list(itertools.accumulate(map(len, groups)))  # of each symbol, and of the end
    sounded = [[x for x in each if x in known and x not in _BETWEEN_WORDS] for each in alone]
    if not any(sounded) or set(symbols) <= _BETWEEN_WORDS:
        return Pronunciation(ids, [], unknown)
    spans = zip(_with_silent_ones(words, sounded), _spans(sounded, symbols), strict=True)
    return Pronunciation(ids, [(x, firsts[a], firsts[b]) for x, (a, b) in spans], unknown)


def _transcribed(words: list[str], config: VoiceConfig) -> list[str]:
    """The phrase's symbols, and then those of each word by itself."""
    if config.phoneme_type == "text":
        return [each.casefold() for each in (" ".join(words), *words)]
    words = as_said(words, config.language)
    phrase = " ".join(filter(None, words))
    clauses = [each.strip() for each in _CLAUSE.findall(_DASH.sub(", ", phrase))]
    found = espeak.to_ipa([*clauses, *words], config.language)
    # The voices were trained with each clause's punctuation, which espeak-ng leaves out.
    marks = [_MARKS.get(clause.rstrip(CLOSERS + " ")[-1:], "") for clause in clauses]
    whole = " ".join(ipa + mark for ipa, mark in zip(found, marks, strict=False) if ipa)
    return [whole, *found[len(clauses) :]]


def _with_silent_ones(words: list[str], sounded: list[list[str]]) -> list[str]:
    """The words that have a sound. Others, such as a dash, join the word before them."""
    starts = [index for index, symbols in enumerate(sounded) if symbols]
    return [" ".join(words[a:b]) for a, b in itertools.pairwise([0, *starts[1:], len(words)])]


def _spans(words: list[list[str]], symbols: list[str]) -> list[tuple[int, int]]:
    """Where each word that has a sound lies among the phrase's symbols.

    Spaces do not tell, since "1,000" is said as two words and "in the" as one. So we line the
    phrase up with its words as they sound alone, which is nearly the same.
    """
    words = [word for word in words if word]
    joined = [symbol for word in words for symbol in (*word, " ")][:-1]
    pairs = [(-1, -1), *_common_symbols(joined, symbols), (len(joined), len(symbols))]
    places = np.interp(range(len(joined)), *np.transpose(pairs)).round().astype(int).tolist()
    spans, passed, end = [], 0, 0
    for word in words:
        start = min(max(places[passed], end), len(symbols))
        while start > end and symbols[start - 1] not in _BETWEEN_WORDS:
            start -= 1
        end = min(max(places[passed + len(word) - 1] + 1, start), len(symbols))
        passed += len(word) + 1
        spans.append((start, end))
    return spans


def _common_symbols(ours: list[str], theirs: list[str]) -> list[tuple[int, int]]:
    """A longest common subsequence, as the index of each of its symbols in both lists."""
    lengths, others = np.zeros((len(ours) + 1, len(theirs) + 1), int), np.array(theirs)
    for i, symbol in enumerate(ours):
        longer = np.maximum(lengths[i, 1:], lengths[i, :-1] + (others == symbol))
        lengths[i + 1, 1:] = np.maximum.accumulate(longer)
    pairs, i, j = [], len(ours), len(theirs)
    while i and j:
        if ours[i - 1] == theirs[j - 1]:
            i, j = i - 1, j - 1
            pairs.append((i, j))
        elif lengths[i - 1, j] >= lengths[i, j - 1]:
            i -= 1
        else:
            j -= 1
    return pairs[::-1]
