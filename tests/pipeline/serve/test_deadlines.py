"""When a packet was due: the server's stalls count against it, and a client's pauses do not."""

import numpy as np
import pytest

from hopline.serve.deadlines import Stalls, StreamClock

PACKET, HOP = 0.01, 0.016


def lateness(sent, stalls_at=(), seconds=PACKET):
    """For packets sent at these times to a server that stands still from each start to its end."""
    stalls, found, now = Stalls(), [], 0.0
    clock = StreamClock(stalls, now)
    ticks = [(time, False) for time in np.arange(0, max(sent), 0.005)]
    for time, is_packet in sorted(ticks + [(time, True) for time in sent]):
        waits = [end for start, end in stalls_at if start < time < end]
        now = max(now + 0.0003 * is_packet, time, *waits)
        if not is_packet:
            stalls.look(now)
            continue
        due = clock.due(now, seconds)
        found.append(now - due if clock.keeps_real_time(due, seconds) else np.nan)
    return np.array(found)


STEADY = np.arange(1, 1000) * PACKET


def test_every_packet_that_waited_through_a_stall_is_late_by_its_own_wait():
    late = lateness(STEADY, [(1, 3), (4, 6), (7, 9)])
    assert 600 <= (late > HOP).sum() < 630
    assert late.max() == pytest.approx(2, abs=0.02) and not late[-50:].any()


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
