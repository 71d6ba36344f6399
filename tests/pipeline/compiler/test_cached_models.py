"""Users' own models are compiled once, and never served stale."""

import copy
import functools
import os
import subprocess
import sys
import threading
import types
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline import cache
from hopline.backends import torch_step
from hopline.compiler import object_digest
from hopline.compiler.analysis import Analysis
from hopline.compiler.rules import RULES

from support.streams import assert_close, run_chunked

SETTINGS = {"multiple": 4}
helper = types.ModuleType("a_helper")


@pytest.fixture
def analyses(monkeypatch, tmp_path):
    """Grows by one with each model that is really compiled."""
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    made, analyse = [], Analysis.__init__
    monkeypatch.setattr(Analysis, "__init__", lambda *args: made.append(analyse(*args)))
    return made


def padded(x, multiple):
    """At the first probe's length, every power of two gives the same calls."""
    return F.pad(x, (0, -x.shape[-1] % multiple))


class Padding(nn.Module):
    multiple = 4

    def __init__(self):
        super().__init__()
        self.conv, self.settings = nn.Conv1d(1, 1, 3, padding=1), types.SimpleNamespace(extra=1)
        self.register_buffer("gain", torch.ones(1), persistent=False)

    def forward(self, x):
        return padded(self.conv(x) * self.gain, self.multiple * self.settings.extra)


def exact(model, **options):
    stream, x = hopline.streamify(model, torch.randn(1, 1, 64), **options), torch.randn(1, 1, 99)
    assert_close(run_chunked(stream, x), model(x).detach())
    return stream


def test_an_equal_model_is_not_compiled_again_whatever_its_example_holds(analyses):
    first, second = Padding(), Padding()
    second.load_state_dict(first.state_dict())
    assert exact(first).delay == exact(second).delay
    assert len(analyses) == 1


def test_another_backend_is_checked_against_the_model_without_a_new_analysis(analyses, monkeypatch):
    exact(model := lambda x: x.tanh())
    exact(model, backend="onnx")
    monkeypatch.setitem(torch_step.KERNELS, "tanh", torch.sin)
    with pytest.raises(hopline.NotStreamable, match="differs from offline"):
        exact(model, backend="torch")
    assert len(analyses) == 1


def test_a_rule_that_a_program_replaces_takes_effect(analyses, monkeypatch):
    exact(model := lambda x: x.tanh())
    by_sigmoid = replace(RULES["tanh"], lower=lambda op, x: (x * 2).map("sigmoid") * 2 - 1)
    monkeypatch.setitem(RULES, "tanh", by_sigmoid)
    exact(model)
    assert len(analyses) == 2


def in_a_closure():
    multiple = 4

    def change(_):
        nonlocal multiple
        multiple = 8

    return torch.no_grad()(lambda x: padded(x, multiple)), change


def with_module(change):
    model = Padding()
    return model, lambda patch: change(model, patch)


def with_array():
    multiple = np.array([4])
    return lambda x: padded(x, int(multiple[0])), lambda _: multiple.fill(8)


def with_partial():
    model = functools.partial(padded, multiple=4)
    return model, lambda _: model.keywords.update(multiple=8)


def with_helper():
    helper.MULTIPLE = 4
    return lambda x: padded(x, helper.MULTIPLE), lambda _: setattr(helper, "MULTIPLE", 8)


CHANGES = {
    "a weight": lambda: with_module(lambda m, _: m.conv.weight.data.add_(1e-3)),
    "a buffer that is not saved": lambda: with_module(lambda m, _: m.gain.fill_(2)),
    "a nested attribute": lambda: with_module(lambda m, _: setattr(m.settings, "extra", 2)),
    "a class attribute": lambda: with_module(lambda _, p: p.setattr(Padding, "multiple", 8)),
    "a hook": lambda: with_module(lambda m, _: m.register_forward_hook(lambda *a: padded(a[2], 8))),
    "a function's code": lambda: with_module(
        lambda _, p: p.setattr(padded, "__code__", (lambda x, n: F.pad(x, (0, -x.shape[-1] % (2 * n)))).__code__)
    ),
    "a patched library": lambda: with_module(lambda _, p: p.setattr(F, "conv1d", lambda x, *_: x * 2)),
    "a closure behind a decorator": in_a_closure,
    "an array": with_array,
    "a partial": with_partial,
    "a helper module": with_helper,
    "a global": lambda: (lambda x: padded(x, SETTINGS["multiple"]), lambda p: p.setitem(SETTINGS, "multiple", 8)),
    "the environment": lambda: (
        lambda x: x.clamp(max=float(os.environ.get("CEILING", "9"))), lambda p: p.setenv("CEILING", "0.5")
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_takes_effect(name, analyses, monkeypatch):
    model, change = CHANGES[name]()
    exact(model), exact(model)
    assert len(analyses) == 1
    change(monkeypatch)
    exact(model)
    assert len(analyses) == 2


def test_another_version_of_any_library_compiles_again(analyses, monkeypatch):
    exact(model := Padding())
    monkeypatch.setattr(object_digest, "_installed_packages", lambda: "einops-99.dist-info")
    exact(model)
    assert len(analyses) == 2


def test_a_model_that_cannot_be_looked_into_is_compiled_each_time(analyses):
    lock = threading.Lock()

    def model(x):
        with lock:
            return x * 2

    exact(model), exact(model)
    assert len(analyses) == 2


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_stream_keeps_its_weights_when_the_model_s_change(is_writable, analyses, monkeypatch):
    if not is_writable:
        monkeypatch.setattr(cache, "write_file", lambda *_: None)
    model, x = nn.Conv1d(256, 256, 1), torch.randn(1, 256, 20)
    stream, wanted = hopline.streamify(model, x, backend="torch"), model(x).detach()
    model.weight.data.zero_()
    assert_close(stream(x), wanted)


def test_a_cached_start_gives_the_same_warning(analyses):
    x, messages = torch.randn(1, 1, 64), []
    for example in (x, x, x + 1):
        with pytest.warns(hopline.HoplineWarning) as caught:
            hopline.streamify(lambda x: x / x.std(), example, running_stats=True)
        messages.append(str(caught[0].message))
    assert len(analyses) == 1 and messages[0] == messages[1]
    assert messages[0].startswith(f"{messages[2]}; on your example")


def test_a_model_that_writes_to_a_large_buffer_starts_afresh_in_each_probe():
    class Halving(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("taps", torch.randn(64, 64, 9))

        def forward(self, x):
            derived = self.taps.mul_(0.5).tanh()
            return F.conv1d(x, derived.add_(1) - self.taps.tanh())

    model, x = Halving(), torch.randn(1, 64, 50)
    assert_close(run_chunked(hopline.streamify(model, x), x), model(x))


NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.names, self._own_hash = {"a", "b", "c"}, hash("salted")
        self.gain = float(open("gain.txt").read())
    def forward(self, x):
        import config
        return x * self.gain * config.SCALE
"""
RUN = """
import logging, hopline, numpy
logging.basicConfig(level="INFO")
print(hopline.load("g.yaml").process(numpy.ones((1, 9), "float32"), rate=8000)[0, 0])
"""


@pytest.mark.long
def test_a_graph_s_model_is_kept_for_the_next_process_until_what_it_reads_changes(tmp_path):
    nodes = 'i: {type: audio_in}, net: {type: torch, module: "net.py:Net"}, o: {type: audio_out}'
    files = {"net.py": NET, "config.py": "SCALE = 0.5", "g.yaml": f"version: 1\nnodes: {{{nodes}}}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def start(gain):
        (tmp_path / "gain.txt").write_text(gain)
        command = [sys.executable, "-c", RUN]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return float(done.stdout), "Compiling net" in done.stderr

    assert [start("1"), start("1"), start("0.5")] == [(0.5, True), (0.5, False), (0.25, True)]


def test_weights_that_change_between_two_uses_of_a_graph_are_not_cached_as_the_old_ones(analyses):
    def graph_of(model):
        build = hopline.GraphBuilder()
        build.add("audio_out", build.add(model, build.add("audio_in")))
        return build.build()

    trained, x = nn.Conv1d(1, 1, 3, padding=1), np.ones((1, 99), np.float32)
    original = copy.deepcopy(trained)
    graph_of(original).open(8000).close()
    (graph := graph_of(trained)).open(8000).close()
    trained.weight.data.add_(1)
    graph.process(x, rate=8000)
    assert_close(graph_of(original).process(x, rate=8000), original(torch.tensor(x)).detach())


def test_a_mocked_library_does_not_keep_a_model_from_compiling(monkeypatch):
    monkeypatch.setitem(sys.modules, "tanh", MagicMock())
    exact(lambda x: x.tanh())
