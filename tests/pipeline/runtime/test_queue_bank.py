import numpy as np
import pytest

from hopline.runtime.queue import StepQueue
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK, Block, QueueBank

SLOTS = FEWEST_IN_BLOCK


@pytest.mark.parametrize(("frame", "dtype"), [((1,), "float32"), ((2, 3), "complex64"), ((), "i8")])
def test_its_queues_hold_what_separate_queues_would(frame, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    bank = QueueBank(frame, dtype, SLOTS)
    banked = [bank.open(slot) for slot in range(SLOTS)]
    plain = [StepQueue(frame, dtype) for _ in range(SLOTS)]

    def steps(*rows, count):
        return rng.integers(1, 10**6, (*rows, *frame, count)).astype(dtype)

    for turn in range(1500):
        slots = rng.permutation(SLOTS)[: rng.integers(1, SLOTS + 1)]
        slot, width = slots[0], int(rng.choice([0, 1, 7, 40]))
        match rng.choice(["put", "take", "put many", "take many", "take many", "reopen"]):
            case "put":
                given = steps(count=20_000 if turn % 97 == 0 else width)
                banked[slot].put(given)
                plain[slot].put(given)
            case "take":
                assert np.array_equal(banked[slot].take(width), plain[slot].take(width))
            case "put many":
                counts = rng.integers(0, width + 1, len(slots))
                bank.put(block := Block(slots, steps(len(slots), count=width), counts))
                for slot, row, count in zip(*block, strict=True):
                    plain[slot].put(row[..., :count])
            case "take many":
                counts = np.minimum(bank.sizes[slots], width)
                for slot, row, count in zip(slots, bank.peek(slots, width), counts, strict=True):
                    assert np.array_equal(row[..., :count], plain[slot].take(width))
                bank.drop(slots, counts)
            case "reopen":
                assert np.array_equal(banked[slot].peek(), plain[slot].take())
                banked[slot] = bank.open(slot)
        assert [*map(len, banked)] == [*map(len, plain)]


def test_one_slot_s_backlog_takes_no_room_in_the_others_and_is_given_back():
    bank, slots, backlog = QueueBank((1,), np.dtype("f"), 1000), np.arange(1000), 10**6
    queues = [bank.open(slot) for slot in slots]
    queues[3].put_zeros(backlog)
    for _ in range(20):
        bank.put(Block(slots, np.ones((1000, 1, 10), "f"), np.full(1000, 10)))
        bank.drop(slots, np.full(1000, 9))
    assert bank.memory.size < 10 * backlog
    bank.close(3)
    assert bank.memory.size < backlog / 2
    assert np.array_equal(queues[4].take(), np.ones((1, 20)))
