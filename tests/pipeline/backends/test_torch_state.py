"""The torch step keeps its state in place, since each copy is a kernel in a CUDA graph."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hopline.backends import choice
from hopline.backends.torch_step import TorchStep
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT

from support.gpu_programs import results_in_a_pool
from support.small_programs import given
from support.streams import assert_close


def delayed(steps):
    x = given(3, 2, 5)
    return Program.build([x], [ops.history(x, 1, steps, "past")], {})


def swapping():
    """Each piece of state takes the other's old value."""
    x = given(4)
    a, b, c = (ops.placeholder("state", name, (4,), FLOAT) for name in "abc")
    return Program.build([x], [a + 2 * b + 3 * c], {a: b, b: c, c: a + x})


@pytest.mark.parametrize(
    "program",
    [*map(delayed, (1, 2, 3, 16, 17, 41)), swapping()],
    ids=["1", "2", "3", "16", "17", "41", "swapping"],
)
def test_each_form_of_state_rests_moves_and_resets_as_on_the_cpu(program):
    found, wanted = (
        results_in_a_pool(choice.start(x, program, 3), hops=70) for x in ("torch", "native")
    )
    assert_close(found[0], wanted[0], 1e-6)


class Writes(TorchDispatchMode):
    """Counts the elements that each kind of operation writes. A view writes none."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and result.is_floating_point():
            self.counts[name] += (args[-1] if name == "scatter_" else result).numel()
        return result


@pytest.mark.parametrize(
    ("steps", "written"),
    [(2, {"copy_": 2 + 4, "where": 2}), (100, {"scatter_": 2, "gather": 102, "copy_": 102})],
)
def test_a_short_history_is_its_own_window_and_a_long_one_is_a_ring(steps, written):
    """The counts are in steps. One of the copies is the output's."""
    step = TorchStep(delayed(steps), 1, torch.device("cpu"), ())
    ports = torch.ones(1, dtype=bool), torch.ones(1, 3, 2, 5), torch.ones(1, 3, steps + 2, 5)
    state = step.state.zeros(1)
    with Writes() as writes:
        step(*ports, *state)
    assert {name: count // 15 for name, count in writes.counts.items()} == written
