"""Writes the part of the driver that differs from graph to graph. c/driver.c has its types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hopline.export.c_text import block, constants, fields, quoted, value
from hopline.export.kernels import Kernel, Piece
from hopline.export.manifest import Manifest, Port, Resampling, Stage, longest_units
from hopline.export.parameters import Parameter
from hopline.export.targets import ExportTarget
from hopline.program.length import Length
from hopline.program.streaming import StreamingProgram, output_name


def table_text(
    manifest: Manifest,
    parameters: Sequence[Parameter],
    symbols: Mapping[Kernel, str],
    notice_symbol: str,
    target: ExportTarget,
) -> str:
    ports = (port for stage in manifest.stages for port in stage.outputs)
    lengths = dict.fromkeys(port.length for port in ports if port.length)
    functions = {length: f"length_{number}" for number, length in enumerate(lengths)}
    up, down = (manifest.output_rate / manifest.rate).as_integer_ratio()
    counts = {
        "INPUT_COUNT": len(manifest.inputs),
        "OUTPUT_COUNT": len(manifest.outputs),
        "EDGE_COUNT": len(manifest.rings),
        "STAGE_COUNT": len(manifest.stages),
        "PARAMETER_COUNT": len(parameters),
        "CONTROL_COUNT": len(manifest.controls),
        "LATENCY": manifest.latency,
        "OUTPUT_UP": up,
        "OUTPUT_DOWN": down,
    }
    ends = {"INPUTS": manifest.inputs, "OUTPUTS": manifest.outputs}
    paragraphs = [
        [f"void {symbol}(unsigned char *memory);" for symbol in symbols.values()]
        + [f"extern const char {notice_symbol}[];"],
        [constants(counts), f"static const size_t MEMORY_BYTES = {manifest.memory_bytes};"],
        [f"static const unsigned {name} = {bits:#x};" for name, bits in target.cpu_checks.items()],
        [_edges(manifest)],
        [
            f"static const int {name}[] = {{{', '.join(str(x.number) for x in rings.values())}}};"
            for name, rings in ends.items()
        ],
        [f"static const struct parameter PARAMETERS[] = {block(map(_parameter, parameters))};"],
        [_controls(manifest, parameters)],
        [
            f"static int64_t {name}(int64_t n) {{ return {_formula(length)}; }}"
            for length, name in functions.items()
        ],
        [_stages(manifest, symbols, functions)],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _edges(manifest: Manifest) -> str:
    rows = (
        f"/* {x.number}: {quoted(str(edge))}, {quoted(str(x.spec).replace('×', 'x'))} */\n"
        + fields(
            rows=x.rows,
            width=x.width,
            capacity=x.capacity,
            is_audio=x.spec.kind == "audio",
            at=x.at,
        )
        for edge, x in manifest.rings.items()
    )
    return f"static const struct edge EDGES[] = {block(rows)};"


def _parameter(parameter: Parameter) -> str:
    return fields(
        name=quoted(parameter.name) if parameter.name else "NULL",
        initial=parameter.initial,
        lowest=parameter.lowest,
        highest=parameter.highest,
        is_whole=parameter.kind != "number",
    )


def _controls(manifest: Manifest, parameters: Sequence[Parameter]) -> str:
    numbers = {control: number for number, x in enumerate(parameters) for control in x.controls}
    rows = (
        f"/* {quoted(x.name)} */ "
        + fields(parameter=numbers[x.name], steps=x.steps, glide=x.glide, at=x.at)
        for x in manifest.controls
    )
    return f"static const struct control CONTROLS[] = {block(rows)};"


def _formula(length: Length) -> str:
    text, *others = [_formula(part) for part in length.parts] or ["n"]
    for other in others:
        text = f"{'most' if length.pick == 'max' else 'least'}({text}, {other})"
    if length.scale != 1:
        text = f"{length.scale} * ({text})"
    if length.offset:
        text += f" {'+' if length.offset > 0 else '-'} {abs(length.offset)}"
    return text if length.divisor == 1 else f"divide_down({text}, {length.divisor})"


def _stages(
    manifest: Manifest, symbols: Mapping[Kernel, str], lengths: Mapping[Length, str]
) -> str:
    def port(x: Port) -> str:
        timing = {"delay": x.delay, "length": lengths[x.length]} if x.length else {}
        return fields(edge=x.ring.number, steps=x.steps, at=x.at, **timing)

    rows, first_control = [], 0
    for stage in manifest.stages:
        members = [f".function = {symbols[stage.kernel]}, .at = {stage.at}"]
        for side, ports in (("input", stage.inputs), ("output", stage.outputs)):
            listed = f"(const struct port[]){block(map(port, ports))}"
            members.append(f".{side}_count = {len(ports)}, .{side}s = {listed}")
        if count := len(stage.controls):
            members.append(f".first_control = {first_control}, .control_count = {count}")
            first_control += count
        kind, details = _kind(stage)
        members.append(f".{kind} = &(const struct {kind}){details}")
        rows.append(f"/* {', '.join(map(quoted, stage.nodes))} */\n{block(members)}")
    return f"static const struct stage STAGES[] = {block(rows)};"


def _kind(stage: Stage) -> tuple[str, str]:
    if isinstance(stage.kind, StreamingProgram):
        return "region", _region(stage, stage.kind)
    if isinstance(stage.kind, Resampling):
        change, padding = stage.kind
        return "resampler", fields(
            up=change.up,
            down=change.down,
            reach=change.reach,
            padding=padding.upper(),
            phase_at=stage.place("phase"),
        )
    return "chunker", fields(
        received_at=stage.place("received"),
        has_ended_at=stage.place("has_ended"),
        made_at=stage.place(output_name(len(stage.outputs))),
        starts_at=stage.place(output_name(len(stage.outputs) + 1)),
    )


def _region(stage: Stage, streaming: StreamingProgram) -> str:
    def row(piece: Piece) -> str:
        return "{" + ", ".join(map(value, piece._replace(at=stage.at + piece.at))) + "}"

    timing = fields(
        hop=streaming.hop,
        preroll=streaming.preroll,
        is_stateless=streaming.is_stateless,
        longest=longest_units(streaming),
    )
    memory = fields(
        end_at=stage.place("end"), state_at=stage.at, state_bytes=stage.kernel.state_bytes
    )
    members = [timing.strip("{}"), memory.strip("{}")]
    if pieces := stage.kernel.pieces:
        listed = f"(const struct piece[]){block(map(row, pieces))}"
        members.append(f".piece_count = {len(pieces)}, .pieces = {listed}")
    return block(members)
