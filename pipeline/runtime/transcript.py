"""The tokens of one sequence, in fixed memory."""

from __future__ import annotations

import numpy as np

from hopline.errors import HoplineError
from hopline.program.value import Array

MOST_KEPT = 2**16  # steps, from the start


class Transcript:
    """Keeps a sequence's start, to compare a new prompt with, and whatever is still to be read."""

    def __init__(self, codebooks: int) -> None:
        self.length = 0
        self._first = np.empty((MOST_KEPT, codebooks), np.int64)
        self._last = self._first[:0]

    def extend(self, tokens: Array, read: int) -> None:
        """The tokens before position `read` will not be asked for again, unless after a rewind."""
        kept = self._first[self.length : self.length + len(tokens)]
        kept[:] = tokens[: len(kept)]
        last = np.concatenate([self.since(read), tokens])
        self._last, self.length = last, self.length + len(tokens)

    def cut(self, length: int) -> None:
        """Shortens the sequence, to a length that `require_kept` allows."""
        self._last, self.length = self._first[:0], length

    def since(self, position: int) -> Array:
        if (count := self.length - position) <= len(self._last):
            return self._last[len(self._last) - count :]
        self.require_kept(self.length)
        return self._first[position : self.length]

    def shared_with(self, tokens: Array) -> int:
        """How many steps both begin with."""
        count = min(len(tokens), self.length, len(self._first))
        differs = (tokens[:count] != self._first[:count]).any(1)
        return int(differs.argmax()) if differs.any() else count

    def require_kept(self, length: int) -> None:
        if length > len(self._first):
            raise HoplineError(
                f"a generator keeps only its first {len(self._first)} tokens, so it cannot go back "
                f"and read {length} again.\nStart anew, with a prompt."
            )
