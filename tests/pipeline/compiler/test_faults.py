"""What goes wrong inside the compiler reaches the user as a refusal, with the model's line."""

import dataclasses
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import hopline
from hopline.compiler.rules import RULES
from hopline.compiler.tracing.decompositions import DECOMPOSITIONS

from support.streams import Net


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


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: x[..., :3],
        lambda x: x * x.sum().item(),
        lambda x: F.pad(x, (-x.shape[-1] % 4, 0)),
        lambda x: x[..., None].expand(*x.shape, x.shape[-1]).exp().sum(-1),
    ],
)
def test_a_refused_model_is_not_kept_in_memory(refused):
    net = Net(lambda conv, x: refused(conv(x)), torch.nn.Conv1d(2, 2, 1))
    with pytest.raises(hopline.NotStreamable):
        hopline.streamify(net, torch.randn(1, 2, 20))
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def test_a_model_that_cannot_be_copied_streams_from_within_a_function():
    locked, x = torch.nn.Tanh(), torch.randn(1, 2, 20)
    locked.lock = threading.Lock()
    with pytest.raises(hopline.HoplineError, match="pass a function that calls it"):
        hopline.streamify(locked, x)
    torch.testing.assert_close(hopline.streamify(lambda x: locked(x), x)(x), x.tanh())
