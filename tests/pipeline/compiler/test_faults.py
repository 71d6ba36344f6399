"""What goes wrong inside the compiler reaches the user as a refusal, with the model's line."""

import dataclasses
import threading

import pytest
import torch

import hopline
from hopline.compiler.rules import RULES
from hopline.compiler.tracing.decompositions import DECOMPOSITIONS


def model(x):
    return x.relu().flip(1)


def broken(*args):
    raise IndexError("out of range")


def blocker_of_model():
    with pytest.raises(hopline.NotStreamable, match=r"IndexError.*out of range") as caught:
        hopline.streamify(model, torch.randn(1, 2, 20))
    (blocker,) = caught.value.blockers
    assert "please report" in blocker.remedy
    return blocker


def test_a_fault_in_a_rule(monkeypatch):
    monkeypatch.setitem(
        RULES, "flip", dataclasses.replace(RULES["flip"], lower=broken, parameters=())
    )
    blocker = blocker_of_model()
    assert blocker.operation == "flip"
    assert blocker.source == f"{__file__}:{model.__code__.co_firstlineno + 1}"


def test_a_fault_in_the_tracer_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, "relu", lambda x: x.shape[9])
    with pytest.raises(hopline.NotStreamable, match=r"runs offline.*IndexError") as caught:
        hopline.streamify(model, torch.randn(1, 2, 20))
    assert __file__ in caught.value.blockers[0].source


def test_a_fault_anywhere_else(monkeypatch):
    monkeypatch.setattr("hopline.compiler.ports.model_output", broken)
    assert blocker_of_model().source == "the model"


def test_a_length_that_only_the_tracer_fails_on_is_not_taken_for_one_that_the_model_refuses():
    def doubled_in_pairs(x):
        y = x.clone()
        y.unfold(-1, 2, 2).mul_(2)
        return y

    with pytest.raises(hopline.NotStreamable, match="runs offline"):
        hopline.streamify(doubled_in_pairs, torch.randn(1, 2, 16))


def test_a_model_that_cannot_be_copied_streams_from_within_a_function():
    locked, x = torch.nn.Tanh(), torch.randn(1, 2, 20)
    locked.lock = threading.Lock()
    with pytest.raises(hopline.HoplineError, match="pass a function that calls it"):
        hopline.streamify(locked, x)
    torch.testing.assert_close(hopline.streamify(lambda x: locked(x), x)(x), x.tanh())
