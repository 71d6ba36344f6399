"""Finds a C compiler and linker for a target, and runs it."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hopline.errors import HoplineError, RunError
from hopline.export.targets import ExportTarget
from hopline.extras import install_command

log = logging.getLogger("hopline")
_OLDEST_GLIBC = "2.17"  # the first for Arm64, from 2012


@dataclass(frozen=True)
class Compiler:
    """The commands that compile and link C for one target."""

    for_libraries: tuple[str, ...]
    for_emulation: tuple[str, ...]
    """It makes programs that need none of the target's libraries."""

    def link_library(self, folder: Path, sources: Sequence[str], *flags: str) -> Path:
        shared = ["-shared", "-fPIC", "-s", "-Wl,-z,defs", "-Wl,-z,now", *flags]
        return _build([*self.for_libraries, *shared, *sources], folder / "library.so")

    def link_program(self, folder: Path, sources: Sequence[str], is_emulated: bool) -> Path:
        command = self.for_emulation if is_emulated else self.for_libraries
        if is_emulated and "ziglang" in command:
            log.info("Building the check. The first time, Zig takes some minutes to build libc.")
        return _build([*command, *sources], folder / "program")


def _build(command: list[str], output: Path) -> Path:
    command += ["-std=c99", "-O2", "-o", output.name]
    done = subprocess.run(
        command, cwd=output.parent, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise RunError(
            f"{shlex.join(command)} failed:\n{done.stderr.strip()[-2000:]}\n"
            "Install the C library's headers for this compiler, or name another in CC."
        )
    return output


def find_compiler(target: ExportTarget) -> Compiler | None:
    """`CC` if it suits the target, then the system's, and then that of the `export` extra."""
    named = shlex.split(os.environ.get("CC", ""))
    if named and not shutil.which(named[0]):
        raise HoplineError(f"CC names {named[0]}, which is not installed.\nCorrect it or unset it.")
    for command in (named, ["cc"], ["gcc"], ["clang"], [f"{target.architecture}-linux-gnu-gcc"]):
        if command and _compiles_for(command, target):
            return Compiler(tuple(command), (*command, "-static"))
    if not find_spec("ziglang"):
        return None
    zig, system = (sys.executable, "-m", "ziglang", "cc", "-target"), f"{target.architecture}-linux"
    return Compiler((*zig, f"{system}-gnu.{_OLDEST_GLIBC}"), (*zig, f"{system}-musl"))


def _compiles_for(command: list[str], target: ExportTarget) -> bool:
    if not shutil.which(command[0]):
        return False
    asked = subprocess.run([*command, "-dumpmachine"], capture_output=True, text=True, check=False)
    return asked.stdout.startswith(target.architecture) and "linux" in asked.stdout


def require_compiler(target: ExportTarget) -> Compiler:
    if compiler := find_compiler(target):
        return compiler
    raise HoplineError(
        f"a plug-in needs a C compiler for {target.name} Linux, such as the `export` extra has.\n"
        f"Run:  {install_command('export')}"
    )
