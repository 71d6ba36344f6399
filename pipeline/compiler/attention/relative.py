"""Transformer-XL's relative scores: queries times a table of distances, then shifted into place.

The shift pads, reshapes and slices across time. Replaying it on a tensor of indices shows which
row of the table each pair ends up with, whichever way the model wrote it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hopline.compiler.attention.band import Band
from hopline.compiler.operation import Operation
from hopline.compiler.rules.shape import RESHAPES
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import Ref, map_leaves
from hopline.compiler.tracing.probes import ProbedCall
from hopline.program import ops
from hopline.program.value import Array, constant, reshape

SHIFTS = (*RESHAPES, "pad", "cat", "slice", "clone", "contiguous")


def takes_table(call: ProbedCall) -> bool:
    """Whether this is queries times a table whose length follows the input's."""
    if call.name != "matmul":
        return False
    queries, table = call.args.values()
    along_rows = queries.first.from_data and queries.growing == [len(queries.first.shape) - 2]
    along_columns = table.growing == [len(table.first.shape) - 1]
    return bool(along_rows and along_columns and not table.first.from_data)


@dataclass(frozen=True)
class Unshifted:
    """Queries times the table of distances, while the model is still shifting that into place.

    `table` and `picks` each take a probed length.
    """

    query: Signal
    table: Callable[[int], Array]  # (..., features, distances)
    picks: Callable[[int], torch.Tensor]  # for each element, the row of the table that it holds

    @staticmethod
    def of(op: Operation, query: Signal, table: Callable[[int], Array]) -> Unshifted:
        def picks(units: int) -> torch.Tensor:
            shape = op.call.by_length[units].outputs[0].shape
            return torch.arange(float(shape[-1])).expand(shape).contiguous()

        return Unshifted(query, table, picks)

    def moved(self, op: Operation) -> Unshifted:
        """After one more call of the shift, which we replay on the picks."""

        def picks(units: int) -> torch.Tensor:
            before = self.picks(units).contiguous()
            call = op.call.by_length.get(units)

            def argument(x: Any) -> Any:
                if not isinstance(x, Ref):
                    return x
                return before if x.from_data else x.value

            return call.operator(**map_leaves(argument, call.args)) if call else before

        return replace(self, picks=picks)

    def distances(self, units: int) -> Array:
        """(queries, keys), once the shift is done."""
        picks = self.picks(units)
        return picks.reshape(-1, *picks.shape[-2:])[0].numpy().astype(np.int64)

    def scores(self, band: Band) -> Signal:
        table, query = constant(self.table(band.units)), band.of_queries(self.query)
        rows = ops.take(table, band.of_grid(self.distances(band.units)), table.ndim - 1)
        query = reshape(query, (*query.shape[:-1], 1, query.shape[-1]))
        product = ops.matmul(query, ops.move_axis(rows, -3, -2))
        return Signal(reshape(product, (*product.shape[:-2], band.keys)))
