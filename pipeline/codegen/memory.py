"""Gives each buffer of a schedule its address, and gathers the weights into one block."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hopline.codegen.expressions import Area, Buffer
from hopline.codegen.loops import Schedule, Statement, nests_in
from hopline.program.value import Array

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each buffer lies, and how large each area of memory is."""

    addresses: dict[Buffer, int]
    """In bytes from the start of the buffer's area. Ports have none: each is its own array."""
    weights: Array
    scratch_bytes: int
    state_bytes: int  # of one slot
    common: frozenset[Buffer] = frozenset()
    """Scratch buffers that the slots of a batch use in turn. They have an area of their own."""
    common_bytes: int = 0

    @property
    def slot_bytes(self) -> int:
        """How far apart the scratch memories of a batch's slots lie.

        It is an odd number of cache lines, so that their rows do not compete for one cache set.
        """
        return self.scratch_bytes | ALIGNMENT


def lay_out(schedule: Schedule, common: frozenset[Buffer] = frozenset()) -> Layout:
    addresses: dict[Buffer, int] = {}
    state_bytes = 0
    for piece in schedule.state.values():
        addresses[piece.read.buffer] = state_bytes
        state_bytes += _padded(piece.read.buffer)
    weights = _place_weights(schedule, addresses)
    used = [buffers_in([statement], "scratch") for statement in schedule.body]
    scratch_bytes = _place_scratch(
        [[x for x in each if x not in common] for each in used], addresses
    )
    common_bytes = _place_scratch([[x for x in each if x in common] for each in used], addresses)
    return Layout(addresses, weights, scratch_bytes, state_bytes, common, common_bytes)


def _padded(buffer: Buffer) -> int:
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT


def buffers_in(statements: Iterable[Statement], area: Area) -> list[Buffer]:
    used = (read.buffer for nest in nests_in(statements) for read in nest.accesses)
    return [buffer for buffer in dict.fromkeys(used) if buffer.area == area]


def _place_weights(schedule: Schedule, addresses: dict[Buffer, int]) -> Array:
    """In the order of use. Equal weights are kept once, however many solver calls read them."""
    buffers = buffers_in(schedule.body, "weights")
    block = np.zeros(sum(map(_padded, buffers)), np.uint8)  # what is not written takes no memory
    by_digest: dict[bytes, int] = {}
    end = 0
    for buffer in buffers:
        assert buffer.arranged is not None
        data, content = buffer.arranged(), block[end : end + buffer.nbytes]
        content.view(data.dtype).reshape(data.shape)[...] = data
        digest = hashlib.sha256(content.data).digest()
        if digest in by_digest:
            content[:] = 0
        else:
            by_digest[digest] = end
            end += _padded(buffer)
        addresses[buffer] = by_digest[digest]
    return block[:end]


def _place_scratch(used: list[list[Buffer]], addresses: dict[Buffer, int]) -> int:
    """Each buffer takes the lowest gap between those still in use. Returns the bytes needed.

    `used` lists the buffers of each statement.
    """
    last_use = {buffer: when for when, buffers in enumerate(used) for buffer in buffers}
    live: list[Buffer] = []
    total = 0
    for when, buffers in enumerate(used):
        live = [buffer for buffer in live if last_use[buffer] >= when]
        for buffer in buffers:
            if buffer in live:
                continue
            address = 0
            for other in sorted(live, key=addresses.__getitem__):
                if addresses[other] < address + _padded(buffer):
                    address = max(address, addresses[other] + _padded(other))
            addresses[buffer] = address
            live.append(buffer)
            total = max(total, address + _padded(buffer))
    return total
