"""What the modules that run a file's operations, one by one, have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from torch import Tensor, nn

from hopline.compiler.importers.fixed_sizes import ExportedShape, FixedSizes, weight_sizes
from hopline.errors import HoplineError


class Unchanging:
    """The tracer copies a model for each run. Its copies can share the description of its graph."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Layer(nn.Module):
    """Makes one operation's calls. The tracer tells calls apart, and names them, by module."""

    def forward(self, operation: Callable[[], Any]) -> Any:
        return operation()


class Interpreter(nn.Module):
    """Holds a file's tensors, and a layer for each of its operations."""

    def __init__(self) -> None:
        super().__init__()
        self._layer_count = 0
        self._tensor_count = 0
        self._weight_sizes: set[int] = set()

    def add_layer(self, label: str) -> str:
        """Returns the layer's name."""
        self._layer_count += 1
        name = f"#{self._layer_count} {label}".replace(".", "_")
        self.add_module(name, Layer())
        return name

    def hold(self, tensor: Tensor) -> str:
        """Returns the name of the attribute that holds it."""
        self._tensor_count += 1
        name = f"tensor{self._tensor_count}"
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)
        self._weight_sizes.update(weight_sizes(tensor))
        return name

    def sizes_for(self, exported: Sequence[ExportedShape], inputs: Sequence[Any]) -> FixedSizes:
        return FixedSizes(exported, inputs, self._weight_sizes)

    def run_layer(self, name: str, operation: Callable[[], Any], sizes: FixedSizes) -> Any:
        try:
            return getattr(self, name)(operation)
        except (RuntimeError, ValueError, LookupError) as error:
            raise HoplineError(f"layer '{name}' failed: {error}{sizes.advice}") from error


def last_uses(reads: Sequence[Iterable[str]], kept: Iterable[str]) -> list[list[str]]:
    """For each operation, the values that no later one reads, so that their memory can go."""
    last_reader = {name: index for index, names in enumerate(reads) for name in names}
    for name in kept:
        last_reader.pop(name, None)
    finished: list[list[str]] = [[] for _ in reads]
    for name, index in last_reader.items():
        finished[index].append(name)
    return finished
