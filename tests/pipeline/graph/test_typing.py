"""Quantities may be written as people write them, and a slip of typing is named."""

import contextlib

import numpy as np
import pytest

import hopline
from hopline import units

from support.graphs import load, noise, streamed


@pytest.mark.parametrize(
    ("nodes", "head", "words"),
    [
        ("a: {type: gain, db: -6,5}", "", "graph.yaml:4: the comma in -6,5"),
        ("a:\n  type: gain\n  db: -6,5", "", "a decimal point, not a comma"),
        ("a: {type: mix, from: [input, input], gains: [0,5, 0,5]}", "", "the comma in 0,5"),
        ("a: {type: resample, rate: '44,1 kHz'}", "", "could mean two things"),
        ("a: {type: gain; db: 3}", "", "commas, not semicolons"),
        ("a: {type: gain, Type: mix}", "", "'type' is set twice"),
        ("a: {type: gain}", "```\n", "Remove the ``` lines"),
        ("a: {type: gain}", "My first graph\n", "a title or a remark"),
    ],
)
def test_a_slip_of_typing_is_named(nodes, head, words, tmp_path):
    with pytest.raises(hopline.HoplineError, match=words):
        load(tmp_path, nodes, head)


def test_levels_and_frequencies_may_carry_their_units(tmp_path):
    nodes = "a: {{type: gain, db: {}}}\nb: {{type: eq, bands: [{{hz: {}, db: {}}}]}}"
    plain, typed = (
        load(tmp_path, nodes.format(*x)) for x in ((-6, 1500, 2), ("-6 dB", "1.5k", "2dB"))
    )
    assert np.array_equal(streamed(plain, noise(999), 8000), streamed(typed, noise(999), 8000))


@pytest.mark.parametrize(
    "parse", [units.seconds, units.sample_rate, units.frame_rate, units.bit_rate]
)
def test_any_text_is_a_quantity_or_a_value_error(parse):
    rng, read = np.random.default_rng(0), 0
    pieces = [*"0123456789" * 2, *".,/e-+ kµ\n\0٣", "ms", "s", "hz", "9" * 5000, "nan", "inf", "e9"]
    for _ in range(3000):
        with contextlib.suppress(ValueError):
            read += parse("".join(rng.choice(np.array(pieces, object), rng.integers(6)))) >= 0
    assert read > 10
