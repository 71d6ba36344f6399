import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from hopline.environment import with_variable

NAME = "HOPLINE_SOME_VARIABLE"


def test_blocks_that_overlap_keep_the_value_until_the_last_one_ends():
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(with_variable(NAME, "1"))
        second.enter_context(with_variable(NAME, "1"))
        first.close()
        assert os.environ[NAME] == "1"
    assert NAME not in os.environ


def test_a_thread_that_wants_another_value_waits_for_its_turn(monkeypatch):
    def read_while_set():
        with with_variable(NAME, "second"):
            return os.environ[NAME]

    monkeypatch.setenv(NAME, "the user's")
    with ThreadPoolExecutor(1) as thread:
        with with_variable(NAME, "first"):
            job = thread.submit(read_while_set)
            assert not wait([job], 0.05).done and os.environ[NAME] == "first"
        assert job.result(60) == "second"
    assert os.environ[NAME] == "the user's"
