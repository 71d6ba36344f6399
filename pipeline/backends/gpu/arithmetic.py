"""C for each pointwise function, cast and number. Operands are names or numbers, never sums."""

from __future__ import annotations

import math

import numpy as np

from hopline.program.value import DType

C_TYPES = {"bool": "u8", "uint8": "u8", "int64": "i64", "float32": "float", "float64": "double"}

# One for each row of `POINTWISE`. CUDA and OpenCL both pick a function by its operand's type.
KERNELS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "rounded_mul": "{0} * {1}",
    "div": "{0} / {1}",
    # Dividing by 0, or the lowest integer by -1, is undefined.
    "quotient": "(u64){1} + 1 < 2 ? (i64)((u64){0} * (u64){1}) : {0} / {1}",
    # Unlike fmax and fmin, these pass a NaN on.
    "max": "{1} != {1} ? {1} : {0} < {1} ? {1} : {0}",
    "min": "{1} != {1} ? {1} : {1} < {0} ? {1} : {0}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "copysign": "copysign({0}, {1})",
    "sqrt": "sqrt({0})",
    "floor": "floor({0})",
    "round": "rint({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift": "(i64)((u64){0} >> {1})",
    "where": "{0} ? {1} : {2}",
    "exp": "exp({0})",
    "log": "log({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "tanh({0})",
    "atan": "atan({0})",
    "erf": "erf({0})",
    "sigmoid": "1.0f / (1.0f + exp(-{0}))",
    "pow": "pow({0}, {1})",
}
# Integers wrap around, which C promises only for unsigned ones.
_OF_INTEGERS = {
    "add": "(i64)((u64){0} + (u64){1})",
    "sub": "(i64)((u64){0} - (u64){1})",
    "mul": "(i64)((u64){0} * (u64){1})",
    "rounded_mul": "(i64)((u64){0} * (u64){1})",
    "neg": "(i64)(0 - (u64){0})",
    "abs": "{0} < 0 ? (i64)(0 - (u64){0}) : {0}",
}


def applied(function: str, dtype: DType, *operands: str) -> str:
    """`dtype` is that of the result."""
    forms = KERNELS | _OF_INTEGERS if dtype.kind == "i" else KERNELS
    return forms[function].format(*operands)


def cast(x: str, old: DType, new: DType) -> str:
    if new.kind == "b":
        return f"{x} != 0"
    if old.kind == "f" and new.kind == "i":
        # A plain cast of NaN is undefined, so a compiler could drop the clamp of an index after it.
        return f"{C_TYPES[old.name].upper()}_TO_I64({x})"
    return f"({C_TYPES[new.name]}){x}"


def literal(number: float, dtype: DType) -> str:
    c_type = C_TYPES[dtype.name]
    if dtype.kind != "f":
        whole = int(number)
        return f"({c_type}){whole}" if abs(whole) < 2**31 else f"(i64){whole % 2**64:#x}u"
    if not math.isfinite(number):  # CUDA's compiler has no header that names these
        return f"({c_type})FLOAT_FROM_BITS({int(np.float32(number).view(np.uint32)):#x}u)"
    text = str(dtype.type(number)) + ("f" if c_type == "float" else "")
    return f"({text})" if text.startswith("-") else text
