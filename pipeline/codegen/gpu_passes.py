"""The passes that share out each loop nest among a GPU's threads.

Neighbouring threads take neighbouring indices along a nest's last parallel axis, so that their
loads and stores fall into the same lines of memory. A thread's register tile is spread out
instead: along an axis of 64 in tiles of 4, one thread has the indices 5, 21, 37 and 53.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from hopline.codegen.expressions import (
    Apply,
    Buffer,
    Expression,
    Fold,
    Read,
    dense_strides,
    reads,
    rewrite,
)
from hopline.codegen.loops import LoopNest, Schedule, Statement
from hopline.codegen.merging import merge_axes
from hopline.codegen.packing import align_weights, with_innermost
from hopline.codegen.schedule import schedule
from hopline.codegen.target import Target
from hopline.program.program import COUNTER, Program

# A warp's 32 threads run in step, as a vector's lanes do, so they want the same memory layout.
_WARP = Target("gpu", "", "", lanes=32, registers=32)
_MOST_THREADS = 256  # in a block. With more, each thread has too few registers for a tile
_MOST_SHARED_BYTES = 47 * 2**10  # a block may ask any card for 48 KiB, less the driver's own words
_THREADS_A_UNIT = 512  # so many keep a multiprocessor busy while some of them wait for memory
_TILE_SIDES, _MOST_CELLS = (8, 6, 5, 4, 3, 2), 16
_FEWEST_TERMS, _FEWEST_PARTS = 64, 4  # a shorter sum, or fewer parts, are not worth a barrier
_ELEMENT_WORK = 16  # multiply-adds that take as long as reading and writing one element


@dataclass(frozen=True)
class GpuTarget:
    """The GPU that code is generated for."""

    block_threads: int
    shared_bytes: int  # that one block may use
    grid_threads: int  # that keep the whole device busy
    most_block_work: int = 2**21
    """In multiply-adds. A larger nest is spread over the grid, and so needs a launch of its own."""

    @classmethod
    def within(cls, block_threads: int, shared_bytes: int, units: int) -> GpuTarget:
        """From a device's limits for one block, and its number of multiprocessors."""
        threads = min(block_threads, _MOST_THREADS)
        return cls(threads, min(shared_bytes, _MOST_SHARED_BYTES), units * _THREADS_A_UNIT)

    def needs_grid(self, nest: LoopNest) -> bool:
        work = math.prod(nest.extents) + _ELEMENT_WORK * math.prod(nest.shape)
        return work > self.most_block_work

    def threads_for(self, nest: LoopNest) -> int:
        return self.grid_threads if self.needs_grid(nest) else self.block_threads


def gpu_schedule(program: Program, target: GpuTarget) -> Schedule:
    merged = schedule(program, _WARP).after(lambda nest: merge_axes(align_weights(nest)))
    split = merged.expanded(lambda nest: _split_fold(nest, target.threads_for(nest)))
    return _counting_last(split.after(lambda nest: _coalesced(_tiled(nest, target))))


def work_items(nest: LoopNest) -> int:
    """How many threads could work on a tiled nest at once."""
    return math.prod(axis.extent // axis.tile for axis in nest.axes if axis.role == "parallel")


def _split_fold(nest: LoopNest, threads: int) -> list[LoopNest]:
    """A few long sums would leave most threads idle. So each is first summed in several parts.

    The parts take turns along the Fold's last axis. What they leave over becomes one more part.
    """
    fold, shape = nest.fold, nest.shape
    if fold is None or (terms := math.prod(fold.extents)) < _FEWEST_TERMS:
        return [nest]
    *outer, length = fold.extents
    parts = min(threads // math.prod(shape), math.isqrt(terms), length)
    if parts < _FEWEST_PARTS:
        return [nest]
    each, left_over = divmod(length, parts)
    all_parts = parts + bool(left_over)
    by_part, *strides = dense_strides((all_parts, *shape))
    partial = Buffer(all_parts * by_part, fold.dtype)

    def one_part(read: Read) -> Read:
        *inner, step = read.inner
        return replace(read, strides=(step, *read.strides), inner=(*inner, step * parts))

    def the_rest(read: Read) -> Read:
        return replace(read, offset=read.offset + read.inner[-1] * each * parts)

    in_parts = rewrite(fold, one_part, (*outer, each))
    pieces = [(Read(partial, (by_part, *strides)), in_parts, (parts, *shape))]
    if left_over:
        into = Read(partial, tuple(strides), parts * by_part)
        pieces.append((into, rewrite(fold, the_rest, (*outer, left_over)), shape))
    total = replace(
        fold, body=Read(partial, tuple(strides), inner=(by_part,)), extents=(all_parts,)
    )
    pieces.append((nest.into, _with_fold(nest.expression, total), shape))
    return [merge_axes(LoopNest.untiled(*piece, nest.sources)) for piece in pieces]


def _with_fold(expression: Expression, fold: Fold) -> Expression:
    done: dict[Expression, Expression] = {}

    def visit(part: Expression) -> Expression:
        if isinstance(part, Apply) and part not in done:
            done[part] = replace(part, args=tuple(map(visit, part.args)))
        return fold if isinstance(part, Fold) else done.get(part, part)

    return visit(expression)


def _tiled(nest: LoopNest, target: GpuTarget) -> LoopNest:
    """Takes the tile with the fewest loads for each term, of those that leave no thread idle.

    A tile's sides divide their axes, so no thread has to check for an edge.
    """
    if (fold := nest.fold) is None:
        return nest
    loaded = [read for read in reads(fold) if not read.is_literal]
    most_cells = min(math.prod(nest.shape) // target.threads_for(nest), _MOST_CELLS)
    sides = [
        (axis, side)
        for axis, extent in enumerate(nest.shape)
        for side in _TILE_SIDES
        if extent % side == 0
    ]
    tiles = [dict(chosen) for count in (1, 2) for chosen in itertools.combinations(sides, count)]

    def cost(tile: dict[int, int]) -> tuple[float, int]:
        cells = math.prod(tile.values())
        loads = sum(
            math.prod(side for axis, side in tile.items() if read.row or read.stride(axis))
            for read in loaded
        )
        return loads / cells, cells

    best = min([{}, *(x for x in tiles if math.prod(x.values()) <= most_cells)], key=cost)
    axes = (replace(axis, tile=best.get(index, 1)) for index, axis in enumerate(nest.axes))
    return replace(nest, axes=tuple(axes))


def _coalesced(nest: LoopNest) -> LoopNest:
    """Lays out weights so that neighbouring threads read neighbouring ones."""
    axis = len(nest.shape) - 1

    def packed(read: Read) -> Read:
        is_scattered = read.is_packable and read.stride(axis) not in (0, 1)
        return with_innermost(read, nest.extents, axis) if is_scattered else read

    return nest.with_accesses(packed)


def _counting_last(nests: Schedule) -> Schedule:
    """Each launch reads the hop counter anew to place its rings, so it must be raised last."""
    counter = nests.state[COUNTER].read.buffer if COUNTER in nests.state else None

    def raises_counter(statement: Statement) -> bool:
        return isinstance(statement, LoopNest) and statement.into.buffer is counter

    return replace(nests, body=tuple(sorted(nests.body, key=raises_counter)))
