"""Counts positions inside the cache for attention's sinks, as StreamingLLM does.

A rotary model has never seen a key that lies further back than its training signals were long.
So once the cache is full, a query meets the sinks as if it stood at the cache's last place, while
it meets recent keys at their true distances.

We get there by tracing again. Each call between the positions and the query also makes a *twin* of
its result, from positions that stop at that place. The twin query then scores the sinks.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from hopline.compiler.refusal import Substitution
from hopline.compiler.tracing.calls import (
    RECURRENT,
    Call,
    Ref,
    leaves,
    map_leaves,
    values_read,
)
from hopline.compiler.tracing.probes import ProbedCall

_NOTE = "counts the positions of the sinks inside the cache"
_twins: weakref.WeakKeyDictionary[Ref, Tensor] = weakref.WeakKeyDictionary()


def renumbering(
    product: ProbedCall, sinks: int, context: int
) -> Iterator[tuple[Substitution, Call]]:
    """What to replace for these scores. Nothing, if their query is made without positions."""
    paths = [list(_calls_before(call.args["self"])) for call in product.by_length.values()]
    shapes = defaultdict(set)
    for call in (call for path in paths for call in path):
        shapes[call.site.key].add(call.outputs[0].shape)
    growing = {key for key, found in shapes.items() if len(found) > 1}
    has_positions = False
    for path, scores in zip(paths, product.by_length.values(), strict=True):
        with_twin: set[Ref] = set()
        for call in path:
            if not with_twin.isdisjoint(values_read(call)):
                yield Substitution(_twice(call), ""), call
            elif _counts_positions(call, growing, scores.outputs[0].shape[-2]):
                yield Substitution(_stopping(call, sinks + context - 1), ""), call
            else:
                continue
            with_twin.update(call.outputs)
        has_positions |= bool(with_twin)
    if has_positions:
        yield Substitution(_scoring(sinks), _NOTE), product.first


def _calls_before(tensor: Ref, seen: set[Call] | None = None) -> Iterator[Call]:
    """Those that made it since the last layer with weights, each after those that it reads."""
    seen = set() if seen is None else seen
    call = tensor.call
    if call is None or call.operator is None or call in seen:
        return
    if tensor.from_data and call.name.startswith(("matmul", "conv", *RECURRENT)):
        return
    seen.add(call)
    for x in values_read(call):
        yield from _calls_before(x, seen)
    yield call


def _counts_positions(call: Call, growing: set[int], queries: int) -> bool:
    """Whether it gives a position for each query, or the row of a table for each."""
    if call.site.key not in growing or call.outputs[0].from_data:
        return False
    if call.name == "arange":
        return call.outputs[0].shape == (queries,) and call.args.get("step", 1) > 0
    if call.name != "slice" or call.args["step"] != 1:
        return False
    maker = call.args["self"].call
    is_table = maker is None or maker.site.key not in growing
    return is_table and call.outputs[0].shape[call.args["dim"]] == queries


def _version(tensor: Tensor) -> Ref:
    """As the tracer knows it, so that a twin follows its tensor through writes in place."""
    tracer: Any = _get_current_dispatch_mode()
    ref: Ref = tracer.version_of(tensor)
    return ref


def _stopping(call: Call, last: int) -> Callable[..., Tensor]:
    operator, names = call.operator, list(call.args)

    def positions(*values: Any) -> Tensor:
        args = dict(zip(names, values, strict=True))
        result: Tensor = operator(**args)
        if "self" in args:
            table, axis = args["self"], args["dim"] % result.ndim
            rows = torch.arange(result.shape[axis]).clamp(max=last) + (args["start"] or 0)
            twin = torch.ops.aten.index(table, [*[None] * axis, rows])
        else:
            twin = result.clamp(max=args.get("start", 0) + args.get("step", 1) * last)
        _twins[_version(result)] = twin
        return result

    return positions


def _twice(call: Call) -> Callable[..., Any]:
    operator, names = call.operator, list(call.args)

    def twin_of(x: Any) -> Any:
        return _twins.get(_version(x), x) if isinstance(x, Tensor) else x

    def with_twin(*values: Any) -> Any:
        args = dict(zip(names, values, strict=True))
        result = operator(**args)
        twins = operator(**map_leaves(twin_of, args))
        for tensor, twin in zip(leaves(result), leaves(twins), strict=True):
            _twins[_version(tensor)] = twin
        return result

    return with_twin


def _scoring(sinks: int) -> Callable[[Tensor, Tensor], Tensor]:
    def scores(query: Tensor, key: Tensor) -> Tensor:
        is_sink = (torch.arange(key.shape[-1]) < sinks).expand(query.shape[-2], -1)
        return torch.where(is_sink, _twins[_version(query)] @ key, query @ key)

    return scores
