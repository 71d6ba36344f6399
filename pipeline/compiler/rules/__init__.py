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
from hopline.compiler.rules.registry import COMPLEX_RULES, RULES, Rule

__all__ = ["COMPLEX_RULES", "RULES", "added_rules", "only_moves_values"]

_OWN_RULES = dict(RULES), dict(COMPLEX_RULES)


def added_rules() -> list[dict[str, Rule]]:
    """The real and the complex rules that a user's program has added or replaced."""
    return [
        {name: each for name, each in table.items() if each is not own.get(name)}
        for table, own in zip((RULES, COMPLEX_RULES), _OWN_RULES, strict=True)
    ]


def only_moves_values(name: str) -> bool:
    """Whether each of an operation's results is an unchanged copy of one of its inputs' values."""
    families = (indexing.__name__, padding.__name__, shape.__name__)
    adds_overlaps = name == "col2im"
    return name in RULES and RULES[name].lower.__module__ in families and not adds_overlaps
