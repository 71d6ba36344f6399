"""The parts of `make models` that need no published model."""

import torch
from torch import nn

from gallery import table
from gallery.cases import Case, Entry
from gallery.measure import measure
from support.programs import ROOT


def entry_of(model, **more):
    return Entry(
        "A net",
        "here",
        "random",
        lambda: Case(model, (torch.randn(1, 2, 300),), 64, 1000, **more),
        False,
    )


def test_a_model_is_measured_in_milliseconds():
    (exact, delay, _, hop), is_as_expected = measure(
        entry_of(nn.ConvTranspose1d(2, 2, 8, 2, 6), options={"hop": 4})
    )
    assert is_as_expected
    assert exact.startswith("yes")
    assert delay == "3 ms"
    assert hop.endswith("for 4 ms")


def test_another_output_or_a_refusal_fails():
    cells, is_as_expected = measure(entry_of(nn.Tanh(), offline=lambda _, x: 1.001 * x.tanh()))
    assert (cells[0], is_as_expected) == ("**no**, 1e-03", False)
    assert measure(entry_of(nn.InstanceNorm1d(2))) == (["refused", "", "", ""], False)


def test_a_run_of_some_models_keeps_the_others_rows():
    page, order = (ROOT / "docs/models.md").read_text("utf-8"), ["a", "b"]
    rows = {name: table.row(name, entry_of(None), ["yes"] * 4) for name in order}
    once = table.with_rows(page, rows, order, "a laptop")
    twice = table.with_rows(
        table.with_rows(page, {"b": rows["b"]}, order, "a server"),
        {"a": rows["a"]},
        order,
        "a laptop",
    )
    assert once == twice
    assert f"{rows['a']}\n{rows['b']}\n\nMeasured on a laptop.\n\n- " in once
