"""Steps lanes that are in step. No queue is touched, so each costs almost no Python."""

from __future__ import annotations

import math

import numpy as np

from hopline.program.streaming import input_name
from hopline.program.value import Array
from hopline.runtime.guard import peak_bound
from hopline.runtime.runner import Runner

_FIRST_INPUT = input_name(0)


def step_whole_hops(runner: Runner, slots: list[int], hops: Array) -> Array:
    """A hop for each of many slots."""
    rows, executor, hop = np.array(slots), runner.executor, runner.streaming.hop
    runner.views[0][rows], executor.active[rows] = hops, True
    executor.step()
    executor.active[:] = False
    runner.hops += 1
    for slot in slots:
        runner.lanes[slot].done += hop
    results: Array = runner.results[0][rows]
    if not peak_bound(results) < math.inf:
        for row, slot in enumerate(slots):
            results[row] = runner.checked(slot, results[row])
    return results


def step_one_hop(runner: Runner, slot: int, hop: Array) -> Array:
    """For one slot. Both arrays are laid out as their ports are."""
    executor = runner.executor
    executor.inputs[_FIRST_INPUT][slot], executor.active[slot] = hop, True
    executor.step()
    executor.active[slot] = False
    runner.hops += 1
    runner.lanes[slot].done += runner.streaming.hop
    return runner.checked(slot, executor.outputs[0][slot].copy())


def step_through(runner: Runner, slot: int, steps: Array) -> Array:
    """For one slot, and (channels, n) of any whole hops. It stops after one that is spoilt."""
    executor, given, made = runner.executor, runner.views[0][slot], runner.results[0][slot]
    count, hop = steps.shape[1], given.shape[1]
    result = np.empty((len(made), count), made.dtype)
    executor.active[slot] = True
    for start in range(0, count, hop):
        part = min(count - start, hop)
        given[:, :part] = steps[:, start : start + part]
        executor.step()
        result[:, start : start + part] = made[:, :part]
        if not peak_bound(made[:, :part]) < math.inf:
            count = start + part
            break
    executor.active[slot] = False
    runner.hops += -(-count // hop)
    runner.lanes[slot].done += count
    return runner.checked(slot, result[:, :count])
