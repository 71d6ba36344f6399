"""Writes the manual's two generated pages, from the nodes and the rules themselves."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from pathlib import Path

from hopline.compiler.rules import COMPLEX_RULES, RULES
from hopline.compiler.tracing.decompositions import DECOMPOSITIONS
from hopline.graph import registry
from hopline.tools.commands.catalogue import parameter_rows

_NOTE = "<!-- Written by `make docs`. Change the source, not this page. -->"
# These have rules too, but only Hopline itself puts them into a trace.
_INTERNAL = {
    *("control", "last state", "extend_to_longest", "fft_filter", "mark", "seeded_noise"),
    *("open_blocks", "close_blocks"),
}
_OPERATIONS = """# Supported operations

These ATen operations have a streaming rule, on every backend. Anything that PyTorch can split into
them streams too: `einsum`, `nn.MultiheadAttention`, weight norm, most activations, and in-place
forms. Any other operation that treats each frame apart runs on the `torch` backend, with a warning.
[Your own model](your-model.md) lists what is refused.
"""


def operations_page() -> str:
    families: dict[str, set[str]] = defaultdict(set)
    for name, rule in (*RULES.items(), *COMPLEX_RULES.items()):
        families[inspect.getdoc(inspect.getmodule(rule.lower)) or ""].add(name)
    families["Written in terms of those above"] = set(DECOMPOSITIONS)
    lines = [_NOTE, _OPERATIONS, "| Family | Operations |", "|---|---|"]
    for family, names in families.items():
        listed = (f"`{name}`" for name in sorted(names - _INTERNAL) if not name.startswith("_"))
        lines.append(f"| {family} | {', '.join(listed)} |")
    return "\n".join(lines) + "\n"


def nodes_page() -> str:
    lines = [_NOTE, "# Nodes", "", "`hopline nodes TYPE` prints the same in a terminal."]
    for name in registry.node_types():
        cls = registry.node_class(name)
        if not cls.__module__.startswith("hopline."):
            continue
        lines += ["", f"## `{name}`", "", inspect.getdoc(cls) or ""]
        if cls.input_ports is None or cls.input_ports[1:]:
            ports = ", ".join(f"`{port}`" for port in cls.input_ports or ())
            lines += ["", f"Inputs: {ports or 'one, or a list'}."]
        if rows := parameter_rows(cls):
            lines += ["", "| Parameter | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in rows]
    return "\n".join(lines) + "\n"


PAGES = {"operations.md": operations_page, "nodes.md": nodes_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (Path(sys.argv[1]) / page).write_text(write(), "utf-8")
