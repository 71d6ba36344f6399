"""One file for each family of operations. Importing a file registers its rules."""

from hopline.compiler.rules import (  # noqa: F401
    complex_numbers,
    convolution,
    fourier,
    indexing,
    linear_algebra,
    loops,
    padding,
    pointwise,
    primitives,
    products,
    random_numbers,
    recurrence,
    reduction,
    resampling,
    shape,
    warping,
)
from hopline.compiler.rules.registry import COMPLEX_RULES, RULES

__all__ = ["COMPLEX_RULES", "RULES", "only_moves_values"]


def only_moves_values(name: str) -> bool:
    """Whether each of an operation's results is an unchanged copy of one of its inputs' values."""
    families = (indexing.__name__, padding.__name__, shape.__name__)
    return (
        name in RULES and RULES[name].lower.__module__ in families and name != "col2im"
    )  # it adds
