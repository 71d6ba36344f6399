import copy
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hopline.models import storage
from hopline.models.flow.factoring import factor
from hopline.models.flow.predictor import _interleaved
from hopline.models.flow.solvers import SOLVERS, Schedule, Tableau, solve
from hopline.models.flow.tasks import TASKS, config_for, full_size
from hopline.models.flow.unet import UNetFlow, _Block

from support.streams import Net, assert_close, assert_streams, every_backend

RK4 = Tableau(((), (0.5,), (0, 0.5), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6))


@pytest.mark.parametrize(
    ("tableau", "order"), [(SOLVERS["euler"], 1), (SOLVERS["midpoint"], 2), (SOLVERS["heun"], 2)]
)
def test_each_solver_has_its_order(tableau, order):
    def error(steps):  # of dx/dt = x cos t
        end = solve(
            lambda x, t: x + (1 - t) * x * math.cos(t),
            torch.ones(1).double(),
            Schedule(tableau, steps),
        )
        return abs(float(end) - math.exp(math.sin(1)))

    assert math.log2(error(128) / error(256)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("tableau", [*SOLVERS.values(), RK4])
@pytest.mark.parametrize("skip", [0, 0.5])
def test_a_straight_path_is_followed_exactly(tableau, skip):
    assert_close(
        solve(lambda *_: torch.ones(3), torch.randn(3), Schedule(tableau, 2, skip)),
        torch.ones(3),
        1e-5,
    )


def test_early_skip_keeps_the_later_half_of_the_calls():
    whole, skipped = Schedule(SOLVERS["midpoint"], 6), Schedule(SOLVERS["midpoint"], 3, 0.5)
    assert skipped.call_times == pytest.approx(whole.call_times[6:])


def test_the_full_backbone_has_stream_fms_size():
    with torch.device("meta"):
        network = UNetFlow(full_size(config_for("denoise")).flow_channels)
        with FlopCounterMode(display=False) as counter:
            network.unet(torch.zeros(1, 6, 1, 256), torch.zeros(1, 1, 512))
    assert sum(isinstance(module, _Block) for module in network.modules()) == 25
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(27.9e6, rel=0.05)
    assert counter.get_total_flops() / 2 == pytest.approx(2.25e9, rel=0.08)


@pytest.mark.long
@every_backend
@pytest.mark.parametrize("task", ["denoise", "vocode"])
def test_the_full_size_form_streams_at_a_narrow_width(task, backend):
    config = dataclasses.replace(
        full_size(config_for(task)), channels=8, width=8, blocks=1, flow_channels=4, steps=1
    )
    x = (
        torch.randn(1, 12, 80)
        if task == "vocode"
        else torch.randn(1, 12, 257, dtype=torch.complex64)
    )
    assert_streams(storage.flow_model(config), x, backend, axis=1)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_has_a_full_size_that_is_stored_and_opened(task, tmp_path):
    model = storage.flow_model(dataclasses.replace(full_size(config_for(task)), flow_channels=8))
    (path := tmp_path / "full.safetensors").write_bytes(storage.serialise(model))
    assert storage.load(path).config == model.config and model.config.flow_backbone == "unet"


def test_the_interleaved_memory_trains_as_it_streams():
    lstm, x = nn.LSTM(5, 5), torch.randn(11, 2, 5)
    trained = _interleaved(lstm, x, 4)
    assert_close(trained[1::4].detach(), lstm(x[1::4])[0].detach())
    with torch.no_grad():
        assert_close(_interleaved(lstm, x, 4), trained)


def test_factoring_is_exact_for_filters_of_that_rank():
    conv = nn.Conv2d(6, 32, (3, 3), padding=(2, 1), dilation=(2, 1))
    conv.weight.data = torch.einsum(
        "oik,ikt->oit", torch.randn(32, 6, 4), torch.randn(6, 4, 9)
    ).reshape(32, 6, 3, 3)
    model, x = Net(lambda layer, x: layer(x), conv), torch.randn(1, 6, 9, 7)
    factored, rough = copy.deepcopy(model), copy.deepcopy(model)
    assert (factor(factored, 4), factor(rough, 3), factor(copy.deepcopy(model), 8)) == (1, 1, 0)
    assert_close(factored(x).detach(), model(x).detach())
    assert not torch.allclose(rough(x), model(x), atol=0.1)
    assert_streams(factored, x, axis=2)
