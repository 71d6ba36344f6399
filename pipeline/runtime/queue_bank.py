"""The queues of all slots at one port, in one array, so that one NumPy call serves every slot."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hopline.program.value import INT, Array, DType, Shape
from hopline.runtime.queue import StepQueue

FEWEST_IN_BLOCK = 12  # slots. Fewer are quicker one by one, since a block takes more NumPy calls
_MOST_KEPT_STEPS = 2**15  # of room, that a slot keeps for its next stream


class Block(NamedTuple):
    """Steps for several slots, with a row for each."""

    slots: Array
    steps: Array
    """(slots, *frame, width). What lies past a row's count means nothing, and may be NaN."""
    counts: Array


def rows_of(slots: Array) -> Array | slice:
    """An index for these slots. Where they are neighbours it is a slice, which copies nothing."""
    first, last = slots[0], slots[-1]
    is_run = last - first == len(slots) - 1 and (slots[1:] > slots[:-1]).all()
    return slice(first, last + 1) if is_run else slots


class QueueBank:
    """Gives each slot a `StepQueue`. If it `takes_blocks`, `put` and `peek` serve many at once.

    The queues then lie end to end along the time axis of one array. Each has its own length and
    its own room, so slots need not move in step, and one slot's backlog costs the others nothing.
    """

    def __init__(self, frame: Shape, dtype: DType, slots: int) -> None:
        # Pictures are so large that Python's share is nothing, and events are Python objects.
        self.takes_blocks = slots >= FEWEST_IN_BLOCK and len(frame) < 3 and not dtype.hasobject
        self._frame = frame
        self.memory = np.zeros((*frame, 0), dtype)
        self.starts, self.sizes = np.zeros((2, slots), INT)
        """By slot: where in `memory` its waiting steps begin, and how many they are."""
        self.fronts, self.limits = np.zeros((2, slots), INT)
        """By slot: where its room begins and ends."""
        self.as_integers: list[memoryview[int]] = [
            x.data for x in (self.starts, self.sizes, self.fronts, self.limits)
        ]
        """The same four. These give Python's own integers, several times sooner than arrays do."""
        self._used = 0

    def open(self, slot: int) -> StepQueue:
        """An empty queue, which takes the place of the slot's last one."""
        if not self.takes_blocks:
            return StepQueue(self._frame, self.memory.dtype)
        self.close(slot)
        return _BankedQueue(self, slot)

    def close(self, slot: int) -> None:
        self.starts[slot], self.sizes[slot] = self.fronts[slot], 0
        if self.limits[slot] - self.fronts[slot] > _MOST_KEPT_STEPS:
            self.limits[slot] = self.fronts[slot]
            self._repack(spare=0)

    def put(self, block: Block) -> None:
        """Each row is written whole, but its queue grows only by the row's count."""
        slots, width = block.slots, int(block.counts.max())
        if not width:
            return
        sizes = self.sizes[slots]
        is_tight = self.starts[slots] + sizes + width > self.limits[slots]
        if is_tight.any():
            self._make_room_in_all(slots[is_tight], width)
        windows = self._windows(width)
        windows[self.starts[slots] + sizes] = block.steps[..., :width]
        self.sizes[slots] = sizes + block.counts

    def peek(self, slots: Array, width: int) -> Array:
        """A copy of (slots, *frame, width). What lies past a queue's size means nothing."""
        windows = self._windows(width)
        steps: Array = windows[self.starts[slots]]
        return steps

    def drop(self, slots: Array, counts: Array) -> None:
        """Remove each queue's oldest steps. It must hold that many."""
        self.sizes[slots] = sizes = self.sizes[slots] - counts
        self.starts[slots] = np.where(sizes, self.starts[slots] + counts, self.fronts[slots])

    def _windows(self, width: int) -> Array:
        """A view whose row n is the `width` steps from position n on. It may move `starts`."""
        if self._used + width > self.memory.shape[-1]:
            self._repack(spare=width)
        memory = self.memory
        shape = (memory.shape[-1] - width + 1, *self._frame, width)
        return np.ndarray(shape, memory.dtype, memory.data, 0, (memory.itemsize, *memory.strides))

    def make_room(self, slot: int, count: int) -> None:
        """Move the slot's steps to the front of its room, or of a larger one."""
        start, size = self.starts.item(slot), self.sizes.item(slot)
        waiting = self.memory[..., start : start + size]
        if 2 * (size + count) > self.limits[slot] - self.fronts[slot]:
            room = 3 * (size + count)  # more than twice, so that it seldom has to grow again
            if self._used + room > self.memory.shape[-1]:
                self._repack(spare=room)
            self.fronts[slot], self.limits[slot] = self._used, self._used + room
            self._used += room
        self.starts[slot] = front = self.fronts[slot]
        self.memory[..., front : front + size] = waiting

    def _make_room_in_all(self, slots: Array, count: int) -> None:
        sizes, rooms = self.sizes[slots], self.limits[slots] - self.fronts[slots]
        longest = int(sizes.max())
        can_move = (2 * (sizes + count) <= rooms) & (longest <= rooms)
        for slot in slots[~can_move].tolist():
            self.make_room(slot, count)
        slots, windows = slots[can_move], self._windows(longest)
        windows[self.fronts[slots]] = windows[self.starts[slots]]
        self.starts[slots] = self.fronts[slots]

    def _repack(self, spare: int) -> None:
        """Lay the rooms out in a new array, without those that were given up.

        The old array is left as it is, so the views that queues have handed out still hold.
        """
        old, rooms = self.memory, self.limits - self.fronts
        self.limits[:] = rooms.cumsum()
        self.fronts[:], self._used = self.limits - rooms, int(self.limits[-1])
        self.memory = np.zeros((*self._frame, 2 * self._used + spare), old.dtype)
        moves = np.stack([self.starts, self.fronts, self.sizes], 1)[self.sizes > 0]
        for start, front, size in moves.tolist():
            self.memory[..., front : front + size] = old[..., start : start + size]
        self.starts[:] = self.fronts


class _BankedQueue(StepQueue):
    """One slot's view of a bank."""

    def __init__(self, bank: QueueBank, slot: int) -> None:
        self._bank, self._slot = bank, slot
        self._starts, self._sizes, self._fronts, self._limits = bank.as_integers

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._sizes[self._slot]

    def __len__(self) -> int:
        return self._sizes[self._slot]

    def _room(self, count: int) -> Array:
        slot = self._slot
        size = self._sizes[slot]
        if self._starts[slot] + size + count > self._limits[slot]:
            self._bank.make_room(slot, count)
        self._sizes[slot], end = size + count, self._starts[slot] + size
        return self._bank.memory[..., end : end + count]

    def peek(self, count: int | None = None) -> Array:
        start, size = self._starts[self._slot], self._sizes[self._slot]
        return self._bank.memory[..., start : start + (size if count is None else min(count, size))]

    def take(self, count: int | None = None) -> Array:
        slot = self._slot
        start, size = self._starts[slot], self._sizes[slot]
        count = size if count is None else min(count, size)
        self._sizes[slot] = size - count
        self._starts[slot] = start + count if count < size else self._fronts[slot]
        return self._bank.memory[..., start : start + count]
