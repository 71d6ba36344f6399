"""Each row of `POINTWISE` against its NumPy form, on every backend. A new row is tested at once."""

import numpy as np
import pytest

from hopline.backends import choice
from hopline.program import ops
from hopline.program.functions import POINTWISE, Operands
from hopline.program.program import Program

from support.streams import every_backend

APPROXIMATED = [name for name, row in POINTWISE.items() if row.operands is Operands.FLOAT32]
OF_INTEGERS = ("quotient", "shift")


def computed(name, operands, backend):
    """An array becomes an input, and a number a constant."""
    arrays = {f"x{index}": x for index, x in enumerate(operands) if isinstance(x, np.ndarray)}
    inputs = {key: ops.placeholder("input", key, x.shape, x.dtype) for key, x in arrays.items()}
    first, *rest = (inputs.get(f"x{index}", x) for index, x in enumerate(operands))
    executor = choice.start(backend, Program.build(inputs.values(), [first.map(name, *rest)], {}))
    for key, x in arrays.items():
        executor.inputs[key][0] = x
    executor.step()
    return executor.outputs[0][0]


def by_numpy(name, operands):
    in_full = [x.astype(float) if np.asarray(x).dtype.kind == "f" else x for x in operands]
    with np.errstate(all="ignore"):
        return POINTWISE[name].numpy(*in_full)


def random_operands(name, dtype):
    rng, shape = np.random.default_rng(0), (POINTWISE[name].arity, 203)
    if dtype == "bool":
        operands = list(rng.random(shape) < 0.5)
    elif dtype == "int64":
        operands = list(rng.integers(1, 9, shape) * rng.choice([-1, 1], shape))
    else:
        operands = list(rng.normal(0, 2, shape).astype(dtype))
    operands[-1][:20] = operands[0][:20]  # so that comparisons meet equal operands
    if name == "where":
        operands[0] = operands[0] > 0
    return [abs(operands[0]), 2] if name == "shift" else operands


def dtypes_of(name):
    if name in OF_INTEGERS:
        return ["int64"]
    return [*POINTWISE[name].operands.value, *(["float64"] if name in APPROXIMATED else [])]


@every_backend
@pytest.mark.parametrize("name", POINTWISE)
def test_a_function_gives_what_numpy_gives(name, backend):
    for dtype in dtypes_of(name):
        operands = random_operands(name, dtype)
        tolerance = 1e-5 if dtype == "float32" else 1e-9
        found, wanted = computed(name, operands, backend), by_numpy(name, operands)
        np.testing.assert_allclose(
            found * 1.0, wanted * 1.0, tolerance, tolerance / 10, err_msg=dtype
        )


@pytest.mark.parametrize("name", APPROXIMATED)
def test_a_native_function_is_accurate_and_keeps_its_special_values(name):
    sizes = np.geomspace(1e-6, 80, 2000)
    given = np.concatenate([sizes, -sizes, [0, 1, np.nan, np.inf, -np.inf]]).astype("f")
    operands = [given, *[np.float32(3)] * (POINTWISE[name].arity - 1)]
    near_zeros = 1e-7 if name in ("sin", "cos") else 0
    found, wanted = computed(name, operands, "native"), by_numpy(name, operands)
    np.testing.assert_allclose(found, wanted, rtol=5e-6, atol=near_zeros)


def test_native_exp_is_finite_as_far_as_a_float_reaches():
    given = np.linspace(86, 90, 401, dtype="f")
    for operands in ([given], [-given]):
        with np.errstate(over="ignore"):
            wanted = np.float32(by_numpy("exp", operands))
        np.testing.assert_allclose(computed("exp", operands, "native"), wanted, 5e-6, 2e-38)


@every_backend
def test_large_integers_are_divided_as_python_divides_them(backend):
    sizes = np.array([1, 7, 3 * 2**30, 2**32, 2**40 + 3, 2**62 + 1])
    both_signs = np.concatenate([sizes, -sizes])
    a, b = (grid.ravel() for grid in np.meshgrid(both_signs, both_signs))
    for divisor in (b, 2**32, -(2**32)):
        np.testing.assert_array_equal(computed("floordiv", [a, divisor], backend), a // divisor)


def test_native_pow_keeps_the_special_values_of_both_operands():
    sizes = np.float32([0, 0.5, 1, 2, 3, np.inf])
    special = np.concatenate([sizes, -sizes, np.float32([np.nan])])
    operands = [grid.ravel() for grid in np.meshgrid(special, special)]
    found, wanted = computed("pow", operands, "native"), by_numpy("pow", operands)
    np.testing.assert_allclose(found, wanted, rtol=5e-6)
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_copysign_reads_and_writes_the_sign_of_zero_and_infinity(dtype, backend):
    sizes = np.array([0, np.finfo(dtype).tiny, 1.5, np.finfo(dtype).max, np.inf], dtype)
    special = np.concatenate([sizes, -sizes])
    operands = [grid.ravel() for grid in np.meshgrid(special, special)]
    found, wanted = computed("copysign", operands, backend), np.copysign(*operands)
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))
