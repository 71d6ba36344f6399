"""int8 weights in groups, against the same products in float32."""

import dataclasses

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from hopline.backends import choice
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.executor import CpuExecutor
from hopline.backends.cpu.machine import host_target, target_machine
from hopline.backends.cpu.module import module_text
from hopline.codegen.memory import lay_out
from hopline.codegen.target import Target
from hopline.program import ops
from hopline.program.half_weights import with_half_weights
from hopline.program.program import Program
from hopline.program.quantisation import GroupedConv, GroupedMatmul, quantised
from hopline.program.value import constant

from support.graphs import noise
from support.small_programs import given, run
from support.streams import assert_close


def exact_in_int8(*shape):
    """Whole numbers, with 127 so frequent that every group has it. Only the signal is rounded."""
    rng = np.random.default_rng(0)
    numbers = np.where(rng.random(shape) < 0.6, 127, rng.integers(0, 128, shape))
    return constant(numbers * rng.choice([-1.0, 1.0], shape))


def conv(x, weight, stride, dilation, groups=1):
    def build():
        signal = given(*x)
        return signal, ops.conv(signal, exact_in_int8(*weight), stride, dilation, groups)

    return build


def matmul(x, weight, on_left=False):
    def build():
        factors = [given(*x), exact_in_int8(*weight)]
        return factors[0], ops.matmul(*factors[:: -1 if on_left else 1])

    return build


PRODUCTS = {
    "one row": matmul((1, 192), (192, 200)),
    "one group": matmul((7, 64), (64, 77)),
    "odd channels": matmul((13, 257), (257, 33)),
    "stacks": matmul((3, 2, 5, 70), (2, 70, 40)),
    "weights on the left": matmul((130, 9), (50, 130), on_left=True),
    "taps": conv((2, 96, 21), (40, 96, 3), (2,), (2,)),
    "one dilated step": conv((1, 33, 17), (48, 33, 3), (1,), (8,)),
    "groups": conv((1, 134, 9), (70, 67, 2), (1,), (1,), 2),
    "pictures": conv((1, 32, 9, 8), (32, 32, 7, 6), (1, 1), (1, 1)),
}


def program_of(build):
    x, y = build()
    return Program.build([x], [y], {})


def result(program, x, backend="native+int8"):
    executor = choice.start(backend, program)
    executor.inputs["x"][0] = x
    executor.step()
    return executor.outputs[0][0]


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_integers_are_right_and_do_not_depend_on_the_tile(name):
    program = program_of(PRODUCTS[name])
    smaller = quantised(program, "int8")
    assert any(isinstance(value.op, GroupedMatmul | GroupedConv) for value in smaller.values)
    (found,) = run(choice.start("native+int8", program))
    assert_close(found, *run(choice.start("torch", program)), 5e-5)
    for lanes in (4, 16):
        target = dataclasses.replace(host_target(), lanes=lanes, registers=32)
        assert np.array_equal(found, *run(CpuExecutor(program, 1, target, "int8")))


@pytest.mark.parametrize("name", ["one row", "one dilated step"])
def test_a_pool_gives_the_bits_of_a_lone_stream(name):
    program = program_of(PRODUCTS[name])
    pool, x = choice.start("native+int8", program, 7), noise(7, *program.inputs["x"].shape)
    pool.inputs["x"][:] = x
    pool.step()
    assert np.array_equal(pool.outputs[0], [result(program, each) for each in x])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_weights_that_fit_16_bits_are_halved_and_give_the_same_bits(half):
    matrix = torch.from_numpy(noise(384, 200, seed=1)).to(half).float().numpy().T
    matrix[9, :3] = 2.0**-24, -0.0, 32768  # the first is subnormal in float16
    other, x = matrix.copy(order="K"), noise(1, 200)
    other[-1, -1] = np.nextafter(other[-1, -1], np.float32(1))
    signal = given(1, 200)
    fits, fails = (
        Program.build([signal], [ops.matmul(signal, constant(each))], {})
        for each in (matrix, other)
    )
    assert with_half_weights(fits, True).weight_bytes == matrix.nbytes // 2
    assert with_half_weights(fails, True).weight_bytes == matrix.nbytes
    found, in_full = result(fits, x, "native"), result(fails, x, "native")
    assert np.array_equal(found[:, :-1], in_full[:, :-1])
    assert_close(found, x @ matrix, 1e-6)


def test_a_large_weight_costs_only_its_group_precision():
    matrix, x = noise(256, 64, seed=1), noise(1, 256)
    matrix[0], x[0, :64] = 100, 0
    signal = given(1, 256)
    program = Program.build([signal], [ops.matmul(signal, constant(matrix))], {})
    assert_close(result(program, x), x @ matrix, 0.02)


def test_each_step_is_rounded_by_itself_at_any_level():
    program = program_of(PRODUCTS["one group"])
    x = noise(7, 64) * np.float32([1, 1e-20, 1e20, 0, 1, 1, 1])[:, None]
    x[4, 5], x[5, 6], x[6] = np.nan, np.inf, -1  # the last gives the largest sum of integers
    found, wanted = result(program, x), result(program, x, "native")
    for step in (0, 1, 2, 6):
        assert_close(found[step], wanted[step], 5e-5)
    assert not found[3].any() and not np.isfinite(found[4:6]).any()


@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("haswell", "+avx2,+fma", "vpmaddwd"),
        ("alderlake", "+avx2,+fma,+avxvnni", "vpdpwssd"),
        ("skylake-avx512", "+avx512f,+avx512bw", "vpmaddwd"),
        ("icelake-server", "+avx512f,+avx512bw,+avx512vnni", "vpdpwssd"),
        ("neoverse-n1", "+neon", "smlal"),
    ],
)
def test_a_processor_s_integer_dot_product_is_used(cpu, features, instruction):
    architecture = "aarch64" if "neon" in features else "x86_64"
    target = Target.for_cpu(f"{architecture}-unknown-linux-gnu", features, cpu)
    nests = cpu_schedule(program_of(PRODUCTS["one group"]), target, "int8")
    module = llvm.parse_assembly(module_text(nests, lay_out(nests), target))
    assembly = target_machine(target).emit_assembly(module)
    assert instruction in assembly and "vpmulld" not in assembly
