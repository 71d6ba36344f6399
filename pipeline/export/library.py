"""A whole graph as C: an object file with its code and weights, a driver, a header, an example."""

from __future__ import annotations

import hashlib
from pathlib import Path

from hopline.engine.engine import Engine
from hopline.engine.feed import Feed
from hopline.export import c_text
from hopline.export.c_text import quoted
from hopline.export.kernels import Kernel, object_file
from hopline.export.manifest import MAX_CHUNK, Manifest, Ring
from hopline.export.parameters import LARGEST, Parameter, parameters_of
from hopline.export.refusals import refuse_what_compiling_shows
from hopline.export.table import table_text
from hopline.export.targets import ExportTarget
from hopline.plan.plan import Plan

FORMAT_VERSION = 1
_HEADER, _DRIVER, _MODEL, _EXAMPLE, _NOTICE = ".h", ".c", "_model.o", "_example.c", "_NOTICE.txt"


def file_names(name: str) -> list[str]:
    """Each starts with the export's prefix, so several exports can share a folder."""
    endings = (_HEADER, _DRIVER, _MODEL, _EXAMPLE, _NOTICE)
    return [c_text.identifier(name) + ending for ending in endings]


class Library:
    """The files of a C export. Making them needs no compiler or linker.

    `notice` has the licences and credits.
    """

    def __init__(self, plan: Plan, name: str, target: ExportTarget, notice: str) -> None:
        refuse_what_compiling_shows(plan)
        self.name, self.target, self.prefix = name, target, c_text.identifier(name)
        self.manifest = manifest = Manifest(plan, target.codegen)
        self.engine = Engine(plan)
        """The graph as Hopline runs it, which the export is held to."""
        with Feed(self.engine) as feed:
            live = feed.controls.names
        parameters = parameters_of(plan, live, [control.name for control in manifest.controls])
        self.parameters = [parameter for parameter in parameters if parameter.name]
        self.fixed = [name for name in live if all(x.name != name for x in parameters)]
        """The parameters that only a stream in Hopline can change."""

        self.linked = [self.prefix + _DRIVER, self.prefix + _MODEL]
        """What a program must be built with."""
        self.example = self.prefix + _EXAMPLE
        notice = f"Exported by Hopline, in C export format {FORMAT_VERSION}.\n\n{notice}"
        symbols, notice_symbol = self._symbols(), f"{self.prefix}_notice_text"
        table = table_text(manifest, parameters, symbols, notice_symbol, target)
        kernels = {symbol: kernel for kernel, symbol in symbols.items()}
        self.files = {
            self.prefix + _HEADER: self._header(),
            self.prefix + _DRIVER: self.source("driver.c", table=table),
            self.prefix + _MODEL: object_file(kernels, {notice_symbol: notice}, target.codegen),
            self.example: self.source("example.c"),
            self.prefix + _NOTICE: notice.encode(errors="replace"),
        }

    def write_to(self, folder: Path) -> None:
        """For building in an empty folder of our own."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def source(self, template: str, **parts: str) -> bytes:
        return c_text.from_template(template, self.prefix, name=quoted(self.name), **parts).encode()

    def _symbols(self) -> dict[Kernel, str]:
        """Each holds a digest, so a driver does not link with an object of another layout."""
        symbols = {}
        for number, kernel in enumerate(dict.fromkeys(x.kernel for x in self.manifest.stages)):
            digest = hashlib.sha256(f"{kernel.assembly}{kernel.places}".encode()).hexdigest()
            symbols[kernel] = f"{self.prefix}_step{number}_{digest[:8]}"
        return symbols

    def _header(self) -> bytes:
        manifest = self.manifest
        sizes = {
            "FORMAT_VERSION": FORMAT_VERSION,
            "RATE": f"{manifest.rate} /* of the input, in Hz */",
            "OUTPUT_RATE": c_text.value(float(manifest.output_rate)),
            "INPUT_CHANNELS": sum(ring.rows for ring in manifest.inputs.values()),
            "OUTPUT_CHANNELS": sum(ring.rows for ring in manifest.outputs.values()),
            "MAX_CHUNK": f"{MAX_CHUNK} /* the most samples that a call takes */",
            "MAX_OUTPUT": f"{manifest.max_output} /* the most that it writes */",
        }
        channels = [*_channels("input", manifest.inputs), *_channels("output", manifest.outputs)]
        parameters = [line for parameter in self.parameters for line in _described(parameter)]
        parameters += [f"{quoted(name)} was fixed by the export" for name in self.fixed]
        return self.source(
            "header.h",
            target=f"Linux on {self.target.description}",
            sizes="\n".join(f"#define {self.prefix.upper()}_{n} {x}" for n, x in sizes.items()),
            channels=_listed(channels),
            parameters=_listed(parameters or ["This graph has none."]),
        )


def _listed(lines: list[str]) -> str:
    return "\n".join(f" *     {line}" for line in lines)


def _channels(side: str, rings: dict[str, Ring]) -> list[str]:
    lines, first = [], 0
    for name, ring in rings.items():
        last = f" to {side}[{first + ring.rows - 1}]" if ring.rows > 1 else ""
        lines.append(f"{side}[{first}]{last}: node {quoted(name)}")
        first += ring.rows
    return lines


def _limit(word: str, bound: float) -> str:
    if abs(bound) >= LARGEST:
        return ""
    shown = round(bound, 12)  # a bound that is itself not allowed comes as its neighbour
    if shown == bound:
        return f" {word} {shown:g}"
    return f" {word} just {'over' if bound > shown else 'under'} {shown:g}"


def _described(parameter: Parameter) -> list[str]:
    if parameter.kind == "boolean":
        allowed = "0 or 1"
    else:
        allowed = "a whole number" if parameter.kind == "integer" else "a number"
        allowed += _limit("from", parameter.lowest) + _limit("up to", parameter.highest)
    lines = [f"{quoted(parameter.name or '')}: {allowed}, at first {parameter.initial:g}"]
    if parameter.description:
        lines.append(f"    {quoted(parameter.description)[1:-1]}")
    return lines
