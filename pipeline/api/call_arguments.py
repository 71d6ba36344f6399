"""Finds, in the arguments of a call, the chunk for each input of a model's stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import _pytree as pytree

from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import HoplineError


class CallArguments:
    """A stream is called as its model is, but may leave out what does not run in time."""

    def __init__(self, model: TracedModel) -> None:
        self._example, self._names, self._implied = model.arguments, model.names, model.implied
        self._places = model.places
        self._input_count = len(model.examples)
        self._timed = [index for index, axis in enumerate(model.axes) if axis is not None]

    def by_input(
        self, chunks: tuple[Any, ...], named: dict[str, Any], steps_taken: Callable[[int], int]
    ) -> dict[int, Any]:
        """Each array that was passed, by its input's index. `steps_taken` takes such an index."""
        if self._input_count == len(chunks) == 1 and _is_array(chunks[0]) and not named:
            return {0: chunks[0]}
        if len(chunks) == 1 and isinstance(chunks[0], dict) and isinstance(self._example, dict):
            named, chunks = chunks[0], ()
        if self._implied:
            chunks, named = self._without_implied(chunks, named, steps_taken)
        self._refuse_new_constants(chunks, named)
        if named and isinstance(self._example, dict):
            found = _by_name(self._example, named)
        else:
            found = self._in_order(arrays_in((chunks, named)))
        if any(found.get(index) is None for index in self._timed):
            raise HoplineError(
                f"this stream takes {self._input_count} tensors or arrays, as the example had.\n"
                "Pass a chunk for each input that runs in time."
            )
        return found

    def _in_order(self, arrays: list[Any]) -> dict[int, Any]:
        """They are either all inputs, or only those that run in time."""
        for indices in (self._timed, range(self._input_count)):
            if len(arrays) == len(indices):
                return dict(zip(indices, arrays, strict=True))
        return {}

    def _without_implied(
        self, chunks: tuple[Any, ...], named: dict[str, Any], steps_taken: Callable[[int], int]
    ) -> Any:
        """Lengths and masks may be left out. Those that are passed must say "no padding"."""
        by_name = bool(named) and isinstance(self._example, dict)
        with_paths, layout = pytree.tree_flatten_with_path(named if by_name else (chunks, named))
        names = [pytree.keystr(path) for path, _ in with_paths] if by_name else self._names
        if len(names) != len(with_paths):
            self._refuse_lengths_as_others([leaf for _, leaf in with_paths])
            return chunks, named
        given = {name: leaf for name, (_, leaf) in zip(names, with_paths, strict=True)}
        for place, implied in self._implied.items():
            name, chunk = self._names[place], given.get(self._names[implied.signal])
            if given.get(name) is None or not _is_array(chunk):
                continue
            steps_so_far = steps_taken(self._places.index(implied.signal))
            if not implied.allows(given[name], chunk, steps_so_far):
                raise HoplineError(
                    f"input {name} says that part of this chunk is padding, but a stream is one "
                    "whole signal.\nCut the padding off, and call flush() where the signal ends."
                )
            given[name] = None
        rest = pytree.tree_unflatten(list(given.values()), layout)
        return (chunks, rest) if by_name else rest

    def _refuse_lengths_as_others(self, given: list[Any]) -> None:
        """For `model(x, lengths, speaker)`, nothing tells which of the two `stream(x, n)` gives."""
        has_static_inputs = len(self._timed) < self._input_count
        if not has_static_inputs or len(arrays_in(given)) != self._input_count:
            return
        for place, implied in self._implied.items():
            if place < len(given) and np.shape(given[place]) == np.shape(implied.example):
                raise HoplineError(
                    "this call leaves out an input, so it is unclear whether it passes "
                    f"{self._names[place]}.\nPass every input of the model, or the signals alone."
                )

    def _refuse_new_constants(self, chunks: tuple[Any, ...], named: dict[str, Any]) -> None:
        """What is no tensor in the example was compiled in, and so cannot change."""
        pairs: list[tuple[Any, Any]] = [((chunks, named), self._example)]
        if named and isinstance(self._example, dict):
            pairs = [(tree, self._example.get(name)) for name, tree in named.items()]
        for given, compiled in ((_constants(a), _constants(b)) for a, b in pairs):
            if given and given != compiled:
                raise HoplineError(
                    f"this call passes {given}, but the stream was compiled for {compiled}.\n"
                    "To change a value, make it a tensor in the example, with no time axis."
                )


def _by_name(example: dict[str, Any], named: dict[str, Any]) -> dict[int, Any]:
    names = [name for name, tree in example.items() for _ in arrays_in(tree)]
    given = {name: iter(arrays_in(tree)) for name, tree in named.items()}
    return {index: next(given[name], None) for index, name in enumerate(names) if name in given}


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def arrays_in(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if _is_array(x)]


def _constants(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if x is not None and not _is_array(x)]
