"""When a packet was due: the server's stalls count against it, and a client's pauses do not."""

import json
import time

import numpy as np
import pytest

from hopline.serve.deadlines import Lateness, Stalls, StreamClock

from support.graphs import graph_file
from support.server import read_to_end, serving

PACKET, HOP = 0.01, 0.016


def lateness(sent, stalls_at=(), unread=(0, 0)):
    """For packets sent at these times to a server that stands still from each start to its end.

    From the start of `unread` to its end, the server runs, but leaves the socket alone.
    """
    unread_from, unread_until = unread
    read_from = [unread_until if unread_from < at < unread_until else at for at in sent]
    stalls, found, now = Stalls(), [], 0.0
    clock = StreamClock(stalls, now)
    ticks = [(at, False) for at in np.arange(0, max(read_from), 0.005)]
    for at, is_packet in sorted(ticks + [(at, True) for at in read_from]):
        waits = [end for start, end in stalls_at if start < at < end]
        now = max(now + 0.0003 * is_packet, at, *waits)
        if not is_packet:
            stalls.look(now)
            continue
        if at == unread_until:
            clock.resume(now)
        due = clock.due(now, PACKET)
        found.append(now - due if clock.keeps_real_time(due, PACKET) else np.nan)
    return np.array(found)


STEADY = np.arange(1, 1000) * PACKET


def test_every_packet_that_waited_through_a_stall_is_late_by_its_own_wait():
    late = lateness(STEADY, [(1, 3), (4, 6), (7, 9)])
    assert 600 <= (late > HOP).sum() < 630
    assert late.max() == pytest.approx(2, abs=0.02) and not late[-50:].any()


def test_so_is_every_packet_that_a_stalled_graph_left_in_the_socket():
    late = lateness(STEADY, unread=(2, 6))
    assert 400 <= (late > HOP).sum() < 420
    assert late.max() == pytest.approx(4, abs=0.02) and not late[-50:].any()


def test_a_sender_that_is_slowed_on_purpose_gets_no_deadlines_by_it():
    late = lateness([*[0.01] * 300, *[0.02] * 300], unread=(0.015, 3))
    assert not (late > HOP).any()


@pytest.mark.parametrize(
    "sent",
    [
        STEADY + 3 * (STEADY > 2),
        STEADY * 1.3,
        np.maximum.accumulate(STEADY + np.random.default_rng(0).uniform(0, 0.1, len(STEADY))),
    ],
    ids=["pause", "slow", "jitter"],
)
def test_a_client_s_own_timing_makes_no_hop_late(sent):
    assert not lateness(sent).any()


def test_a_stall_while_a_client_is_silent_is_soon_forgotten():
    paused = STEADY + 3 * (STEADY > 2)
    assert not lateness(paused, [(3, 4)]).any()
    assert (lateness(paused, [(4.5, 5.01)]) > HOP).sum() <= 25
    assert lateness(paused, [(1.5, 2.1), (4.9, 5.01)])[200:].max() < 0.2


def test_a_sender_has_no_deadlines_while_it_is_ahead_of_real_time():
    late = lateness([*[0.01] * 300, *STEADY + 0.2])
    assert np.isnan(late[60:300]).all() and not late[310:].any()


@pytest.mark.parametrize(
    "late_at, now, is_lasting",
    [
        ([], 9, False),
        (np.arange(5, 9, 0.5), 9, True),
        (np.arange(5, 9, 0.5), 10, False),
        (np.arange(7, 9, 0.5), 9, False),
        ([3, 3, 3, 6, 6, 6, 9, 9, 9], 9, False),
    ],
    ids=["never", "for seconds", "recovered", "just begun", "three stalls"],
)
def test_only_lateness_that_goes_on_is_lasting(late_at, now, is_lasting):
    stream = Lateness()
    for at in late_at:
        stream.note_late_hop(at)
    assert stream.is_lasting(now) == is_lasting


STALLING = """
import time, hopline

class Stalling(hopline.HostNode):
    def hop_steps(self, inputs):
        return 400

    def process(self, x):
        time.sleep(3.5 if x.max() == 1 else 0.004)  # so the server finds it heavy
        return x
"""


@pytest.mark.loopback
def test_a_server_counts_every_hop_that_its_worker_s_stall_makes_late(tmp_path):
    (tmp_path / "stalling.py").write_text(STALLING)
    graph = graph_file(tmp_path, "a: {type: stalling.py:Stalling}")
    with (
        serving(graph, "--rate", 8000, forked=True) as server,
        server.socket("rate=8000") as socket,
    ):
        assert json.loads(socket.recv())["hop_ms"] == 50
        began = time.monotonic()
        for hop in range(68):  # the stall outlasts them all, and 2 s of them fill the inbox
            time.sleep(max(began + 0.05 * hop - time.monotonic(), 0))
            socket.send(np.full(400, hop == 0, "f").tobytes())
        socket.send('{"type": "end"}')
        read_to_end(socket)
        assert server.metric("late_hops_total") == server.metric("hops_total") == 68
