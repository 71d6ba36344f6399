import doctest

import llvmlite.binding as llvm
import pytest

import hopline
from hopline.backends.cpu.compiled import cpu_schedule
from hopline.backends.cpu.machine import target_machine
from hopline.backends.cpu.module import module_text
from hopline.codegen.memory import lay_out
from hopline.codegen.target import Target
from hopline.plan.explain import regions_text

from support.commands import invoke
from support.examples import BLOCK
from support.programs import ROOT

AVX2 = Target.for_cpu("x86_64-unknown-linux-gnu", "+avx2,+fma")


@pytest.fixture
def excerpts(tmp_path, monkeypatch):
    """The architecture page's worked example: writes its files, and gives its output by language."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    section = page.partition("## One convolution")[2].partition("\n## ")[0]
    found = {}
    for language, title, text in BLOCK.findall(section):
        if title:
            (tmp_path / title).write_text(text)
        else:
            found.setdefault(language, []).append(text)
    return found


def assert_shows(whole, excerpt):
    assert doctest.OutputChecker().check_output(
        f"-...{excerpt}...", f"-{whole}", doctest.ELLIPSIS
    ), whole


def test_the_architecture_page_shows_what_the_compiler_makes(excerpts):
    plan = hopline.load("smooth.yaml").plan_at(8000, 1, "native")
    signal, program, nests = excerpts["text"]
    assert_shows(regions_text(plan, AVX2), f"{signal}...{program}...{nests}")

    schedule = cpu_schedule(plan.regions[0].lowered(plan.hop).program, AVX2)
    module = module_text(schedule, lay_out(schedule), AVX2)
    assert_shows(module, *excerpts["llvm"])

    assembly = target_machine(AVX2).emit_assembly(llvm.parse_assembly(module))
    kernel = assembly.partition("k3:")[2].partition("retq")[0].replace("\t", " ")
    for line in excerpts["asm"][0].splitlines():  # their order and registers are LLVM's choice
        assert_shows(kernel, line)


@pytest.mark.long
def test_the_command_explains_each_backend(excerpts):
    on_torch = invoke("plan", "smooth.yaml", "--explain", "--backend", "torch").stdout
    assert "= conv(" in on_torch and "without loop nests" in on_torch
    with pytest.warns(hopline.HoplineWarning, match="low precision"):
        quantised = invoke("plan", "vad", "--explain", "--backend", "native+int8").stdout
    assert "float32(dot(" in quantised and "/models/" in quantised
