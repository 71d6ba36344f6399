"""Loop nests mean the same after each pass. They are run here in NumPy, without any emitter."""

import pickle

import numpy as np
import pytest

from hopline.backends import choice
from hopline.backends.cpu import machine
from hopline.backends.cpu.module import module_text
from hopline.codegen.caches import with_caches
from hopline.codegen.expressions import Fold, Read, RingCursor
from hopline.codegen.loops import Repeat, nests_in
from hopline.codegen.memory import lay_out
from hopline.codegen.merging import merge_axes
from hopline.codegen.packing import align_weights
from hopline.codegen.passes import tiled_schedule
from hopline.codegen.printer import schedule_text
from hopline.codegen.schedule import schedule
from hopline.codegen.target import Target
from hopline.program.functions import POINTWISE
from hopline.program.operations import REDUCTIONS

from support.small_programs import convolutions, every_program, hops_of_noise, recurrence, run
from support.streams import assert_close

AVX2 = Target.for_cpu("x86_64-unknown-linux-gnu", "+avx2,+fma")
AVX512 = Target.for_cpu("x86_64-unknown-linux-gnu", "+avx512f")
NEON = Target.for_cpu("aarch64-unknown-linux-gnu", "+neon")
STAGES = {
    "scheduled": lambda program: schedule(program, AVX2),
    "merged": lambda program: schedule(program, AVX2).after(align_weights).after(merge_axes),
    "tiled for AVX-512": lambda program: tiled_schedule(program, AVX512),
    "tiled for NEON": lambda program: tiled_schedule(program, NEON),
    "with caches": lambda program: tiled_schedule(with_caches(program), AVX2),
}


class Interpreter:
    """It takes all the turns of a nest at once, as the role `parallel` allows."""

    def __init__(self):
        self.memory, self.turns, self.hop = {}, {}, 0

    def array(self, buffer):
        if buffer.data is not None:
            return buffer.data
        return self.memory.setdefault(buffer, np.zeros(buffer.size, buffer.dtype))

    def places(self, read, extents):
        places = np.full(extents, read.offset)
        for axis, index in enumerate(np.indices(extents, sparse=True)):
            places += read.distance(axis, index)
        for cursor in read.cursors:
            is_ring = isinstance(cursor, RingCursor)
            places += cursor.stride * (
                cursor.position(self.hop) if is_ring else self.turns[cursor.repeat]
            )
        return places + read.row_stride * self.evaluate(read.row, extents) if read.row else places

    def evaluate(self, part, extents):
        if isinstance(part, Read):
            return self.array(part.buffer)[self.places(part, extents)]
        if isinstance(part, Fold):
            terms = self.evaluate(part.body, extents + part.extents)
            return REDUCTIONS[part.kind](terms, tuple(range(len(extents), terms.ndim)))
        args = [self.evaluate(arg, extents) for arg in part.args]
        result = args[0] if part.function == "cast" else POINTWISE[part.function].numpy(*args)
        return result.astype(part.dtype)

    def run(self, statements):
        for statement in statements:
            if isinstance(statement, Repeat):
                for turn in range(statement.count):
                    self.turns[statement.number] = turn
                    self.run(statement.body)
            else:
                places = self.places(statement.into, statement.shape)
                assert len(np.unique(places)) == places.size
                result = self.evaluate(statement.expression, statement.shape)
                self.array(statement.into.buffer)[places] = result


@every_program
@pytest.mark.parametrize("stage", STAGES)
def test_the_nests_compute_what_the_program_does(stage, build):
    program, interpreter = build(), Interpreter()
    nests = pickle.loads(pickle.dumps(STAGES[stage](program)))  # which only plain data survives
    wanted = run(choice.start("torch", program))
    source, *results = map(interpreter.array, nests.ports)
    for index, hop in enumerate(hops_of_noise(program)):
        interpreter.hop, source[:] = index, hop.ravel()
        interpreter.run(nests.body)
        for found, hops in zip(results, wanted, strict=True):
            assert_close(found, hops[index].ravel())


@every_program
@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_backends_agree(backend, build):
    program = build()
    found, wanted = run(choice.start(backend, program)), run(choice.start("torch", program))
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)


def test_the_printed_costs_add_up_to_the_program_s():
    for program in (convolutions(), recurrence()):
        lines = schedule_text(tiled_schedule(program, AVX2)).splitlines()
        counts = [line.split()[-2] for line in lines if line.endswith("multiply-adds")]
        assert sum(int(count.replace(",", "")) for count in counts) == program.multiply_adds


def test_a_target_decides_the_vectors_and_the_object_file():
    program = convolutions()
    for target, lanes, elf_machine in ((NEON, 4, 183), (AVX2, 8, 62), (AVX512, 16, 62)):
        nests = tiled_schedule(program, target)
        assert {nest.axes[nest.vector_axis].lanes for nest in nests_in(nests.body)} == {lanes}
        code = machine.object_code(module_text(nests, lay_out(nests), target), target)
        assert code[:4] == b"\x7fELF" and code[18] == elf_machine
