"""The table in the manual's gallery page."""

import re

HEADER = "| Model | Name | From | Weights | Exact | Delay | Compile | A hop |\n|---|---|---|---|---|---|---|---|\n"
_TABLE = re.compile(re.escape(HEADER) + r"((?:\|.*\n)*)(?:\nMeasured on .*\n)?")


def row(name, entry, cells):
    return f"| {' | '.join([entry.title, f'`{name}`', entry.source, entry.weights, *cells])} |"


def with_rows(page, rows, order, machine):
    """The page's text with these rows, by name. Those of the other models in `order` stay."""
    table = _TABLE.search(page)
    old = {line.split(" | ")[1].strip("`"): line for line in table[1].splitlines()}
    lines = "".join(f"{(old | rows)[name]}\n" for name in order if name in old | rows)
    return f"{page[: table.start()]}{HEADER}{lines}\nMeasured on {machine}.\n{page[table.end() :]}"
