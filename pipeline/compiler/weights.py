"""What traces show of a model's weights."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hopline.compiler.dtypes import held_as
from hopline.compiler.rounding import ceil_div
from hopline.compiler.tracing.calls import Call, Ref, Trace, leaves
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import Probes
from hopline.program.value import Array
from hopline.program.weight_recipe import Checksum, Place, TracedWeights

_ROW, _PART = 1021, 64  # values in a row, and rows in a part


def weight_records(probes: Probes) -> dict[str, tuple[float, ...]]:
    """For each module, a number for each tensor that it reads, in rising order.

    By this, saved state can tell whose it is. It is taken from the tensors that the model itself
    holds, which no change to the compiler alters. It is no hash, since a window or a filter bank
    may round differently on another machine.
    """
    numbers: dict[object, float] = {}
    records: list[dict[str, set[float]]] = []
    for trace in itertools.islice(probes.traces.values(), 2):
        record: dict[str, set[float]] = defaultdict(set)
        records.append(record)
        for module, tensor in _held_tensors(trace):
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if place not in numbers:
                numbers[place] = _summary(tensor)
            record[module].add(numbers[place])
    # What differs from one length to the next is no weight.
    common = {module: found & records[-1][module] for module, found in records[0].items()}
    return {module: tuple(sorted(found)) for module, found in common.items() if found}


def traced_weights(probes: Probes) -> TracedWeights:
    lengths = tuple(itertools.islice(probes.traces, 2))
    first, second = probes.traces[lengths[0]], probes.traces[lengths[-1]]
    held = [{(module, tuple(x.shape)) for module, x in _held_tensors(t)} for t in (first, second)]
    constants: dict[Place, dict[Checksum, Array]] = defaultdict(dict)
    known: dict[Ref, dict[Checksum, Array]] = {}
    calls = [*_calls_back_from(first.calls, set(first.outputs))][::-1]
    for call in calls:
        for ref in leaves(call.args):
            if isinstance(ref, Ref) and ref.value is not None:
                if ref not in known:
                    known[ref] = {Checksum.of(x): x for x in _as_constants(ref.value)}
                constants[call.site.module, ref.shape] |= known[ref]
    described = [(call.site.module, _with_numbers(call)) for call in calls]
    return TracedWeights(lengths, sorted(held[0] & held[1]), dict(constants), described)


def _with_numbers(call: Call) -> str:
    if call.name == "control":  # a live parameter's value is no part of the code
        return call.name
    return f"{call.name} {[x for x in leaves(call.args) if isinstance(x, int | float | complex)]}"


def _calls_back_from(calls: list[Call], wanted: set[Ref]) -> Iterator[Call]:
    """Those that these results need, inside scans too, from the last to the first."""
    for call in reversed(calls):
        if not wanted.isdisjoint(call.outputs):
            yield call
            wanted.update(x for x in leaves(call.args) if isinstance(x, Ref))
            if call.body:
                wanted.update(call.body.outputs)
                yield from _calls_back_from(call.body.calls, wanted)


def _as_constants(tensor: Tensor) -> list[Array]:
    """As a Program holds it: in one of its types, and a complex one as two parts."""
    array = portable(tensor).resolve_conj().resolve_neg().numpy()
    parts = (array.real, array.imag) if tensor.is_complex() else (array,)
    return [part.astype(held_as(tensor.dtype), copy=False) for part in parts]


def _held_tensors(trace: Trace) -> list[tuple[str, Tensor]]:
    """Those that no traced call made, each with the module that reads it."""
    found = []
    seen: set[Call] = set()
    calls = list(trace.calls)
    while calls:
        call = calls.pop()
        if call in seen:
            continue
        seen.add(call)
        if call.body:
            calls += call.body.calls
        for ref in (x for x in leaves(call.args) if isinstance(x, Ref)):
            if ref.call:
                calls.append(ref.call)
            elif ref.value is not None and (ref.value.ndim or isinstance(ref.value, nn.Parameter)):
                found.append((call.site.module, ref.value))
    return found


def _summary(tensor: Tensor) -> float:
    """The logarithm of its norm, plus its projection on one fixed, irregular pattern."""
    tensor = tensor.detach()
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    values, across = values.flatten(), _pattern(_ROW)
    down, squares, projection = _pattern(ceil_div(len(values), _ROW)), 0.0, 0.0
    # In parts that stay in the processor's cache, since a weight may have a hundred million values.
    for part, weights in zip(values.split(_ROW * _PART), down.split(_PART), strict=True):
        rows = nn.functional.pad(part, (0, -len(part) % _ROW)).double().nan_to_num_(0, 1, -1)
        squares += float(rows @ rows)
        projection += float(weights @ (rows.view(-1, _ROW) @ across))
    return math.log(squares) / 2 + projection / math.sqrt(squares) if squares else 0.0


def _pattern(size: int) -> Tensor:
    return torch.arange(1, size + 1).double().square().cos()
