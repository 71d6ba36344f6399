"""A long compilation says what it is doing, and Ctrl-C ends it without harm."""

import gc
import io
import itertools
import logging
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

import hopline
from hopline import progress

from support.graphs import load
from support.streams import assert_streams


class Terminal(io.StringIO):
    def isatty(self):
        return True


def waiting_for(is_shown):
    def model(x):
        deadline = time.monotonic() + 30
        while not is_shown() and time.monotonic() < deadline and x.shape[-1] > 64:
            time.sleep(0.01)
        return x * 2

    return model


def test_a_terminal_gets_one_line_which_is_wiped_at_the_end(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    wanted = "\rCompiling the model: tracing 129 steps"
    hopline.streamify(waiting_for(lambda: wanted in terminal.getvalue()), torch.randn(1, 64))
    shown = terminal.getvalue()
    assert wanted in shown and "\n" not in shown and shown.endswith(" \r")


def test_elsewhere_it_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress.log, "propagate", True)
    with caplog.at_level(logging.INFO, "hopline"):
        hopline.streamify(waiting_for(lambda: "tracing" in caplog.text), torch.randn(1, 64))
    assert "Compiling the model: tracing" in caplog.text


def test_many_nodes_are_counted_so_that_the_line_has_room_for_the_progress(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(progress.log, "propagate", True)
    nodes = "\n".join(f"quieter{n}: {{type: gain, db: -1}}" for n in range(9))
    with caplog.at_level(logging.INFO, "hopline"):
        load(tmp_path, nodes).process([0.5], 8000)
    assert "Compiling 9 nodes (" in caplog.text and "quieter" not in caplog.text


def test_a_quick_compilation_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    hopline.streamify(lambda x: x * 3, torch.randn(1, 64))
    assert not terminal.getvalue()


def settings():
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    in_torch = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.get_num_threads()
    threads = [thread for thread in threading.enumerate() if thread.name == "hopline-progress"]
    return modes, in_torch, gc.get_threshold(), signal.getsignal(signal.SIGINT), threads


def compile_until(model, stop_at):
    """Sends Ctrl-C as torch enters or leaves a mode for the nth time, which is the worst moment."""
    count = itertools.count()

    def watch(frame, event, _):
        is_mode = frame.f_code.co_name in ("_push_mode", "_pop_mode")
        if is_mode and event in ("call", "return") and next(count) == stop_at:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        hopline.streamify(model, torch.randn(1, 2, 64))
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_any_moment_of_a_trace_leaves_all_as_it_was():
    model, before = nn.Sequential(nn.Conv1d(2, 2, 3), nn.GELU()), settings()
    for stop_at in range(0, 60, 3):
        with pytest.raises(KeyboardInterrupt):
            compile_until(model, stop_at)
        assert settings() == before
    assert_streams(model, torch.randn(1, 2, 64))


def test_ctrl_c_is_not_lost_to_a_model_that_catches_everything():
    def model(x):
        try:
            signal.raise_signal(signal.SIGINT)
            return x * 5
        except BaseException:
            return x

    with pytest.raises(KeyboardInterrupt):
        hopline.streamify(model, torch.randn(1, 64))
