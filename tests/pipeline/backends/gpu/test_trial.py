"""When `auto` takes a GPU. The card here is the torch backend, with faults and a clock of our own."""

import dataclasses
import secrets
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import hopline
from hopline import gpu
from hopline.backends import choice, verified
from hopline.backends.gpu import cuda_ways, trial
from hopline.backends.torch_executor import TorchDevice, TorchExecutor

from support.graphs import noise, streamed
from support.streams import assert_close

SLOTS = 4


@pytest.fixture
def card(monkeypatch):
    """By its clock, a hop takes the CPU 1 ms, and the card `card.milliseconds`.

    Its name is new, so the cache knows nothing of it.
    """
    card = types.SimpleNamespace(
        name=secrets.token_hex(), milliseconds=0.1, starts=0, now=0, fault=None, failure=None
    )

    class OnTheCard(TorchExecutor):
        def step(self):
            super().step()
            card.now += (card.milliseconds - 1) / 1000
            if card.fault:
                card.fault(self)

    def start(backend, program, slots):
        card.starts += 1
        if card.failure:
            raise card.failure
        return OnTheCard(program, slots, TorchDevice())

    def clock():
        card.now += 0.001
        return card.now

    monkeypatch.setattr(gpu, "identity", lambda: card.name)
    monkeypatch.setattr(gpu, "cards", lambda: [card.name])
    monkeypatch.setattr(gpu, "why_unusable", lambda number: None)
    monkeypatch.setattr(cuda_ways, "_why_no_kernels", lambda number: "this card has none")
    monkeypatch.setattr(choice, "_start_on_gpu", start)
    monkeypatch.setattr(trial, "perf_counter", clock)
    return card


def lowered(model, channels=256, hop=64):
    return hopline.streamify(
        model, torch.randn(1, channels, 2 * hop), hop=hop, backend="native"
    ).runner.streaming


@pytest.fixture(scope="module")
def heavy():
    """Enough work for a trial with four slots, and too little with one. It looks ahead."""
    return lowered(torch.nn.Conv1d(256, 256, 3, padding=1))


def choose(streaming, slots=SLOTS):
    """As a new process would: for a copy of the Program, of which nothing is known in memory."""
    fresh = dataclasses.replace(streaming, program=dataclasses.replace(streaming.program))
    return choice.choose("auto", fresh, slots)


def test_a_card_that_agrees_and_is_faster_is_taken_and_tried_only_once(card, heavy):
    first, second = choose(heavy), choose(heavy)
    assert first == second and first.name == "cuda" and card.starts == 1
    assert "0.10 ms a hop, and the CPU 1.00 ms" in first.why


def test_another_card_or_another_number_of_slots_is_tried_again(card, heavy):
    choose(heavy)
    choose(heavy, 2 * SLOTS)
    card.name += " with another driver"
    choose(heavy)
    assert card.starts == 3


def test_another_card_is_checked_against_the_model_again(card, heavy):
    checks = []
    for change in ("", "", " with another driver"):
        card.name += change
        verified.once(heavy.program, "cuda+kernels", 1, lambda: checks.append(card.name))
    assert len(checks) == len(set(checks)) == 2


@pytest.mark.parametrize("milliseconds", [0.95, 3])
def test_a_card_that_is_not_clearly_faster_is_not_taken(card, heavy, milliseconds):
    card.milliseconds = milliseconds
    assert choose(heavy).name == choose(heavy).name == "native" and card.starts == 1


def tf32_error(executor):
    executor.outputs[0] *= 1.001


def one_nan(executor):
    executor.outputs[0][0].flat[5] = float("nan")


def last_slot_wrong(executor):
    executor.outputs[0][-1] = executor.outputs[0][0]


def wrong_in_a_partly_empty_pool(executor):
    executor.outputs[0] *= executor.active.all()


@pytest.mark.parametrize(
    "fault", [tf32_error, one_nan, last_slot_wrong, wrong_in_a_partly_empty_pool]
)
def test_a_card_that_computes_otherwise_is_reported_and_never_taken(card, heavy, fault):
    card.fault = fault
    with pytest.warns(hopline.HoplineWarning, match="differed from the CPU's"):
        assert choose(heavy).name == "native"
    card.fault = None
    assert "differed" in choose(heavy).why and card.starts == 1


def test_silence_on_both_sides_is_no_agreement(card):
    conv = torch.nn.Conv1d(256, 256, 3, padding=1)
    gated = lowered(lambda x: conv(x) * (x.abs() > 0.9))  # the trial's noise is far quieter
    assert choose(gated).name == "native" and card.starts == 1


def test_a_card_that_fails_in_its_trial_is_reported_and_tried_again_later(card, heavy):
    card.failure = torch.OutOfMemoryError("CUDA out of memory.\nA long paragraph of advice.")
    with pytest.warns(hopline.HoplineWarning, match="CUDA out of memory, so this runs on the CPU"):
        assert choose(heavy).name == "native"
    card.failure = None
    assert choose(heavy).name == "cuda"


def test_a_card_that_fails_after_its_trial_gives_way_to_the_cpu_unless_it_was_asked_for(
    card, heavy
):
    chosen = choose(heavy)
    card.failure = RuntimeError("CUDA error: out of memory")
    with pytest.warns(hopline.HoplineWarning, match="out of memory, so this runs on the CPU"):
        assert choice.start_chosen(chosen, heavy.program, SLOTS)[0].name == "native"
    with pytest.raises(
        hopline.HoplineError, match="cuda backend failed to start: CUDA error: out of"
    ):
        choice.start_chosen(choice.choose("cuda", heavy), heavy.program)


def test_a_card_that_goes_wrong_after_its_trial_gives_way_to_the_cpu(card, monkeypatch):
    model, x = torch.nn.Conv1d(256, 256, 13), torch.randn(1, 256, 128)
    assert hopline.streamify(model, x, hop=64).backend == "cuda"

    def spoil_the_last_hop(executor):  # a trial never ends its signal, so it cannot see this
        collect(executor)
        executor.outputs[0] += executor.inputs["end"][0] < 2**20

    collect = TorchExecutor.collect
    monkeypatch.setattr(TorchExecutor, "collect", spoil_the_last_hop)
    model.reset_parameters()  # since a model is verified only the first time that it runs there
    with pytest.warns(hopline.HoplineWarning, match="so this runs on the CPU"):
        assert hopline.streamify(model, x, hop=64).backend == "native"


def test_a_pool_gives_the_cpus_output_on_a_good_card_and_when_the_card_is_full(card):
    graph, x = hopline.load("denoise"), noise(2048)
    wanted = streamed(graph, x, 16000, backend="native")

    def pooled():
        with graph.open_pool(32, 16000, realtime=False) as pool:
            stream = pool.open()
            return np.concatenate([stream.push(x), stream.flush()])

    assert_close(pooled(), wanted)
    assert card.starts == 2  # the trial, and the pool
    card.failure = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.warns(hopline.HoplineWarning, match="so this runs on the CPU"):
        assert_close(pooled(), wanted)


def test_too_little_work_or_too_many_kernels_need_no_trial(card, heavy):
    assert "too few" in choose(heavy, 1).why
    recurrent = torch.nn.GRU(8, 8, batch_first=True)
    long_scan = lowered(lambda x: recurrent(x.mT)[0].mT, channels=8, hop=512)
    slots = 10**8 // long_scan.program.multiply_adds
    assert "too few" in choose(long_scan, slots).why and card.starts == 0


def test_a_warm_start_of_a_large_pool_imports_no_torch_where_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import sys, hopline\n"
        "hopline.load('denoise').open_pool(64, 16000, realtime=False).close()\n"
        "print('torch' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs[1].strip() == "False"
