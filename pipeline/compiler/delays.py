"""Keeps account of which layers add a signal's delay, for `hopline plan`."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from hopline.compiler.signal import Complex, Signal, parts_of
from hopline.compiler.tracing.calls import Site, leaves
from hopline.program.streaming import AddedDelay
from hopline.program.value import Value

Account = tuple[AddedDelay, ...]


class DelayLedger:
    """Follows each signal back along its latest branch, which is the one that sets its delay.

    Padding at the start lowers the delay, and the causal layer behind it only raises it back.
    So a call is charged only with what it adds beyond the highest delay on the way to it.
    """

    def __init__(self) -> None:
        self._accounts: dict[tuple[Value, Fraction], Account] = {}

    def note(self, site: Site, arguments: Any, results: Any) -> None:
        """One call has been lowered."""
        latest = max(_signals_in(arguments), key=_delay, default=None)
        before = self._account(latest) if latest else ()
        highest = sum(entry.units for entry in before)
        for result in _signals_in(results):
            added = _delay(result) - highest
            account = (*before, AddedDelay(site.source, added)) if added > 0 else before
            self._accounts.setdefault((result.value, _delay(result)), account)

    def of(self, signal: Signal) -> Account:
        """The calls that add this signal's delay, in order. Their shares add up to it."""
        left, entries = _delay(signal), []
        for entry in self._account(signal):
            if left > 0:  # padding further on may have taken some of the delay back
                entries.append(entry._replace(units=min(entry.units, left)))
            left -= entry.units
        return tuple(entries)

    def _account(self, signal: Signal) -> Account:
        return self._accounts.get((signal.value, _delay(signal)), ())


def _signals_in(tree: Any) -> Iterator[Signal]:
    """Those that run in time."""
    for leaf in leaves(tree):
        if isinstance(leaf, Signal | Complex):
            yield from (part for part in parts_of(leaf) if part.time)


def _delay(signal: Signal) -> Fraction:
    """In units, so that signals of different rates compare."""
    assert signal.time
    return signal.time.delay / signal.time.rate
