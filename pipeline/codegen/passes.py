"""The passes that a vector processor needs, in order."""

from __future__ import annotations

from hopline.codegen.loops import LoopNest, Schedule
from hopline.codegen.merging import merge_axes
from hopline.codegen.packing import align_weights, pack_weights
from hopline.codegen.schedule import schedule
from hopline.codegen.target import Target
from hopline.codegen.tiling import tile
from hopline.program.program import Program


def tiled_schedule(program: Program, target: Target) -> Schedule:
    """Each pass gives a loop nest that computes the same, so an emitter may stop after any."""

    def optimised(nest: LoopNest) -> LoopNest:
        return pack_weights(tile(merge_axes(align_weights(nest)), target))

    return schedule(program, target).after(optimised)
