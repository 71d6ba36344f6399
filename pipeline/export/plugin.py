"""A graph's C library as a LADSPA plug-in."""

from __future__ import annotations

import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

from hopline.errors import HoplineError
from hopline.export.c_text import block, constants, quoted, value
from hopline.export.library import Library
from hopline.export.manifest import Manifest, Ring
from hopline.export.parameters import LARGEST, Parameter
from hopline.export.toolchain import Compiler

_FIXED_DEFAULTS = {0: "DEFAULT_0", 1: "DEFAULT_1", 100: "DEFAULT_100", 440: "DEFAULT_440"}
_DEFAULTS_IN_RANGE = {0.25: "DEFAULT_LOW", 0.5: "DEFAULT_MIDDLE", 0.75: "DEFAULT_HIGH"}
_IDS = range(1001, 2**24)  # those below are for development, and hosts may assume 24 bits


class _Port(NamedTuple):
    """A LADSPA port. `kind` and `hints` are expressions in the constants of c/plugin.c."""

    name: str
    kind: str
    hints: str = "0"
    lower: float = 0
    upper: float = 0


def plugin_file(library: Library, compiler: Compiler) -> bytes:
    _refuse_unsuitable(library.manifest)
    with tempfile.TemporaryDirectory() as name:
        library.write_to(folder := Path(name))
        (folder / "plugin.c").write_bytes(library.source("plugin.c", table=_table(library)))
        # A host may load several plug-ins of one graph, so only the descriptor is visible.
        sources = ["plugin.c", *library.linked]
        return compiler.link_library(folder, sources, "-fvisibility=hidden").read_bytes()


def _refuse_unsuitable(manifest: Manifest) -> None:
    for name, ring in manifest.outputs.items():
        if (ring.spec.kind, ring.spec.rate) != ("audio", manifest.rate):
            raise HoplineError(
                f"a plug-in must give audio at its input's rate, but '{name}' gives {ring.spec}.\n"
                "End the graph with a `resample` that has `like`, or use --format c."
            )
    if seconds := manifest.longest_seconds:
        raise HoplineError(
            f"a plug-in runs without end, but the model has positions for {float(seconds):g} s.\n"
            "Use rotary or relative positions, or --format c."
        )


def _audio_ports(rings: dict[str, Ring], kind: str) -> list[_Port]:
    return [
        _Port(name if ring.rows == 1 else f"{name}_{channel + 1}", f"AUDIO | {kind}")
        for name, ring in rings.items()
        for channel in range(ring.rows)
    ]


def _control_port(parameter: Parameter) -> _Port:
    port, initial = _Port(parameter.name or "", "CONTROL | INPUT"), parameter.initial
    if parameter.kind == "boolean":
        return port._replace(hints=f"TOGGLED | DEFAULT_{initial:.0f}", upper=1)
    # A host's slider needs ends, even where the node has none. The host works out the default from
    # them in float32, so ends far beyond a small value would round it away.
    span = 100 * (abs(initial) or 1)
    lower = parameter.lowest if parameter.lowest > -LARGEST else initial - span
    upper = parameter.highest if parameter.highest < LARGEST else initial + span
    default, lower, upper = _default_hint(initial, round(lower, 12), round(upper, 12))
    whole = " | INTEGER" if parameter.kind == "integer" else ""
    return port._replace(hints=f"BOUNDED | {default}{whole}", lower=lower, upper=upper)


def _default_hint(initial: float, lower: float, upper: float) -> tuple[str, float, float]:
    """A default must be one of four numbers, or lie at a quarter of the range or a multiple of one.

    A host would take the nearest of those for any other, and so sound unlike the graph. So we widen
    the range by as little as puts it there, and the plug-in keeps to the true one.
    """
    named = {lower: "DEFAULT_MINIMUM", upper: "DEFAULT_MAXIMUM"}
    named |= {float(number): hint for number, hint in _FIXED_DEFAULTS.items()}
    if initial in named:
        return named[initial], lower, upper

    def width_for(share: float) -> float:
        return max((initial - lower) / share, (upper - initial) / (1 - share))

    share = min(_DEFAULTS_IN_RANGE, key=width_for)
    start = initial - share * width_for(share)
    return _DEFAULTS_IN_RANGE[share], start, start + width_for(share)


def _table(library: Library) -> str:
    manifest, parameters = library.manifest, library.parameters
    ports = [
        *_audio_ports(manifest.inputs, "INPUT"),
        *_audio_ports(manifest.outputs, "OUTPUT"),
        *map(_control_port, parameters),
        _Port("latency", "CONTROL | OUTPUT"),
    ]
    identity = f"{library.name} {manifest.rate} {[port.name for port in ports]}"
    unique_id = _IDS[zlib.crc32(identity.encode(errors="replace")) % len(_IDS)]
    title = f"Hopline {library.name} ({manifest.rate} Hz)"
    hints = (f"{{{x.hints}, {value(x.lower)}, {value(x.upper)}}}" for x in ports)
    ranges = (f"{{{value(x.lowest)}, {value(x.highest)}}}" for x in parameters)
    return "\n".join(
        [
            constants({"UNIQUE_ID": unique_id, "CONTROL_COUNT": len(parameters)}),
            f"static const char LABEL[] = {quoted(library.name)};",
            f"static const char TITLE[] = {quoted(title)};",
            f"static const int PORT_KINDS[] = {block(x.kind for x in ports)};",
            f"static const char *const PORT_NAMES[] = {block(quoted(x.name) for x in ports)};",
            f"static const struct hint PORT_HINTS[] = {block(hints)};",
            f"static const struct range RANGES[] = {block(ranges)};",
        ]
    )
