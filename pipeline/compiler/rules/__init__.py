"""One file for each family of operations. Importing a file registers its rules."""

from hopline.compiler.rules import (  # noqa: F401
    complex_numbers,
    convolution,
    fourier,
    indexing,
    padding,
    pointwise,
    primitives,
    products,
    recurrence,
    reduction,
    resampling,
    shape,
    warping,
)
from hopline.compiler.rules.registry import COMPLEX_RULES, RULES

__all__ = ["COMPLEX_RULES", "RULES"]
