import pytest

from hopline.backends import choice
from hopline.program import ops
from hopline.program.passes import rewritten
from hopline.program.program import Program
from hopline.program.quantisation import quantised

from support.small_programs import convolutions, every_program, given, recurrence, run, weights
from support.streams import assert_close


@every_program
def test_a_pass_that_changes_nothing_gives_the_same_program(build):
    program = build()
    assert str(rewritten(program, lambda value: value)) == str(program)


@pytest.mark.parametrize("build", [convolutions, recurrence])
@pytest.mark.parametrize(
    ("precision", "share", "error"), [("fp16", 0.6, 1e-3), ("int8", 0.3, 2e-2)]
)
def test_quantised_weights_are_smaller_and_nearly_as_good(build, precision, share, error):
    program = build()
    smaller = quantised(program, precision)
    assert smaller.weight_bytes < share * program.weight_bytes
    assert smaller.state == program.state
    (found,), (wanted,) = run(choice.start("native", smaller)), run(choice.start("torch", program))
    assert_close(found, wanted, error)


def test_exact_products_keep_their_weights_and_shared_ones_stay_shared():
    x, shared, exact = given(1, 64), weights(64, 64), weights(64, 80)
    y = ops.matmul(ops.matmul(ops.matmul(x, shared), shared), exact, exact=True)
    smaller, scales = quantised(Program.build([x], [y], {}), "int8"), 64 * 4
    assert smaller.weight_bytes == 64 * 64 + scales + exact.nbytes
