"""The steps that end a live run. Under a deadline, each may run a little longer than the last."""

from __future__ import annotations

import threading
from collections.abc import Collection

from hopline.engine.feed import Feed
from hopline.media.network import Network
from hopline.run.recorder import Recorder
from hopline.run.threads import Threads

_HANG_UP_SECONDS = 1.5  # that a receiver has to take the rest of a run that was stopped
# Seconds past the deadline. They are short, so that a failed run is over within two seconds.
_GRAPH_OVERTIME, _BACKLOG_OVERTIME, _PIPE_OVERTIME = 0.2, 0.5, 0.7
_FILE_OVERTIME = 10  # a slow disk is better waited for than left with a file that has no ending


def drain_graph(
    threads: Threads, computing: Collection[threading.Thread], feeds: Collection[Feed]
) -> None:
    if all(threads.join(thread) for thread in computing):
        return
    for feed in feeds:
        feed.cancel_work()
    for thread in computing:
        if not threads.join(thread, _GRAPH_OVERTIME):
            threads.give_up_on(thread)


def finish_recordings(
    threads: Threads, recorders: Collection[Recorder], network: Network, was_stopped_early: bool
) -> None:
    for recorder in recorders:
        recorder.end()
    hang_up = threading.Timer(_HANG_UP_SECONDS, network.hang_up.set)
    if was_stopped_early:
        hang_up.start()
    for recorder in recorders:
        if not threads.join(recorder.thread, _BACKLOG_OVERTIME):
            recorder.cut_short()
    hang_up.cancel()
    network.hang_up.set()
    for recorder in recorders:
        overtime = _FILE_OVERTIME if recorder.is_file else _PIPE_OVERTIME
        if not threads.join(recorder.thread, overtime):
            threads.give_up_on(recorder.thread)
