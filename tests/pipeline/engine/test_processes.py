"""The one other process that a piece of work gets."""

import os

from hopline.engine.processes import WorkerProcess


def test_a_process_that_has_grown_is_not_replaced():
    def grow():
        import builtins

        from loky import process_executor

        process_executor._MEMORY_LEAK_CHECK_DELAY = 0  # or it looks only once a second
        builtins.kept = b"x" * 400_000_000

    with WorkerProcess() as process:
        first = process.submit(os.getpid).result()
        process.submit(grow).result()
        assert process.submit(os.getpid).result() == first
