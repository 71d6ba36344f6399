"""`hopline export`"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hopline.errors import HoplineError, RunError
from hopline.files import make_folder
from hopline.tools import console
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.api.graph import Graph
    from hopline.media.output_file import OutputFile
    from hopline.plan.plan import Plan
    from hopline.plan.region import Region


class Format(enum.StrEnum):
    C = "c"
    LADSPA = "ladspa"
    ONNX = "onnx"


def export(
    graph: options.GraphName,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="A folder for c, and otherwise a file.")
    ],
    form: Annotated[
        Format | None,
        typer.Option("--format", help="By default ladspa for NAME.so, and otherwise onnx."),
    ] = None,
    rate: Annotated[str, typer.Option(help="The input's sample rate.")] = "48000",
    channels: Annotated[int, typer.Option(help="The input's channels.")] = 1,
    target: Annotated[
        str | None,
        typer.Option(help="x86-64, x86-64-v2, x86-64-v4 or arm64. Default: this machine's kind."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="For its symbols, or the plug-in's label. Default: the graph's."),
    ] = None,
    region: Annotated[
        int | None,
        typer.Option(min=1, help="For onnx: its number in `hopline plan`. Default: the heaviest."),
    ] = None,
    check: Annotated[bool, typer.Option(help="Run c or ladspa beside the graph first.")] = True,
    settings: options.Settings = None,
    force: options.Force = False,
) -> None:
    """Write a graph as a C library or an audio plug-in, or one region of it as ONNX."""
    if str(output) == "-":
        raise HoplineError("an export cannot go to standard output.\nGive -o a file or a folder.")
    form = form or (Format.LADSPA if output.suffix == ".so" else Format.ONNX)
    if form is Format.ONNX and (target or name):
        raise HoplineError("--target and --name are for c and ladspa.\nPass --format c.")
    if form is not Format.ONNX and region:
        raise HoplineError(f"--region is for onnx: {form} holds the whole graph.\nLeave it out.")
    loaded = options.load_graph(graph, settings)
    if form is Format.ONNX:
        _export_region(loaded, output, rate, channels, region, force)
    else:
        name = name or loaded.definition.path.stem
        _export_graph(loaded, output, form, rate, channels, target, name, check, force)


def _export_graph(
    graph: Graph,
    output: Path,
    form: Format,
    rate: str,
    channels: int,
    target_name: str | None,
    name: str,
    should_check: bool,
    force: bool,
) -> None:
    from hopline.export.check import check
    from hopline.export.library import Library, file_names
    from hopline.export.plugin import plugin_file
    from hopline.export.refusals import refuse_python_nodes
    from hopline.export.targets import find_target
    from hopline.export.toolchain import require_compiler

    target = find_target(target_name)
    refuse_python_nodes(graph.definition)
    compiler = require_compiler(target) if form is Format.LADSPA else None
    paths = [output] if compiler else [output / each for each in file_names(name)]
    folder = contextlib.nullcontext() if compiler else _folder(output)
    with folder, _drafts(graph, paths, force) as drafts:
        plan = graph.plan_at(rate, channels, "native")
        plan.check_budget(live=False)
        library = Library(plan, name, target, _notice(plan.regions))
        plugin = plugin_file(library, compiler) if compiler else None
        verdict = check(library, plugin) if should_check else "It was not checked."
        files = {output: plugin} if plugin else {output / n: x for n, x in library.files.items()}
        _publish(drafts, files)
    manifest = library.manifest
    latency = f"{float(1000 * manifest.latency / manifest.output_rate):.1f} ms"
    what = f"the plug-in '{name}'" if plugin else library.prefix
    console.say(
        f"Wrote {what} to {output}, for {manifest.rate} Hz on {target.description}. "
        f"Its latency is {latency}.\n{verdict}"
    )
    if library.parameters:
        console.say(f"Its live parameters: {', '.join(x.name or '' for x in library.parameters)}.")
    if library.fixed:
        console.say(f"It cannot change {' or '.join(library.fixed)}: choose that with --set.")


def _export_region(
    graph: Graph, output: Path, rate: str, channels: int, number: int | None, force: bool
) -> None:
    from hopline.export.onnx import exported

    with _drafts(graph, [output], force) as drafts:
        plan = graph.plan_at(rate, channels, "onnx")
        region = _region_of(plan, number)
        streaming = region.lowered(plan.hop)
        controls = region.control_values(streaming)
        _publish(drafts, {output: exported(streaming, region.rate, controls, _notice([region]))})
    inside = [bound.name for bound in region.nodes]
    outside = [
        row.name
        for row in plan.rows()
        if row.name not in (*inside, *plan.inputs, *plan.outputs) and row.backend != "left out"
    ]
    left_out = f" Not in it: {', '.join(outside)}." if outside else ""
    console.say(f"Wrote {', '.join(inside)} to {output}.{left_out}")


def _region_of(plan: Plan, number: int | None) -> Region:
    if not plan.regions or (number or 1) > len(plan.regions):
        raise HoplineError(
            f"the graph has {len(plan.regions)} compiled region(s).\nSee `hopline plan`."
        )
    heaviest = max(plan.regions, key=lambda each: each.lowered(plan.hop).program.multiply_adds)
    return plan.regions[number - 1] if number else heaviest


def _notice(regions: list[Region]) -> str:
    from hopline.graph.named_files import files_in
    from hopline.graph.node import TensorNode
    from hopline.models.credits import notice

    nodes = [x.node for region in regions for x in region.nodes if isinstance(x.node, TensorNode)]
    return notice(files_in([getattr(node, node.weights_parameter, None) for node in nodes]))


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Makes it and its parents where they are missing, and removes those if the export fails."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    try:
        make_folder(path)
        yield
    except BaseException:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


@contextlib.contextmanager
def _drafts(graph: Graph, paths: list[Path], force: bool) -> Iterator[dict[Path, OutputFile]]:
    """Refuses now, before the slow work, whatever could not be written after it."""
    from hopline.media.output_file import OutputFile
    from hopline.run.clashes import refuse_replacing

    refuse_replacing(graph, [], [str(path.absolute()) for path in paths])
    with contextlib.ExitStack() as discarding:
        drafts = {}
        for path in paths:
            drafts[path] = OutputFile(path, force)
            discarding.callback(drafts[path].discard)
        yield drafts


def _publish(drafts: Mapping[Path, OutputFile], files: Mapping[Path, bytes]) -> None:
    """No file takes its place until all are written, so a full disk leaves the old ones."""
    try:
        for path, content in files.items():
            drafts[path].partial.write_bytes(content)
        for path in files:
            drafts[path].commit()
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}.") from error
