"""A user's file imports its own neighbours, and an edit to any of them takes effect."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from hopline.graph.fingerprint import fingerprint_of
from hopline.graph.registry import load_object

from support.graphs import load


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


IMPORTS = {
    "at the top": "import config\nscale = lambda: config.SCALE",
    "when called": "def scale():\n    from config import SCALE\n    return SCALE",
    "through a package": "import parts.inner\nscale = lambda: parts.inner.SCALE",
    "without __init__.py": "from loose import leaf\nscale = lambda: leaf.SCALE",
    "by name": """
        import importlib, parts
        assert importlib.import_module("parts") is parts
        inner = importlib.import_module("parts.inner")
        scale = lambda: inner.SCALE
    """,
    "by a pickle": "import pickle\nfound = pickle.loads(b'cconfig\\nSCALE\\n.')\nscale = lambda: found",
    "from an added path": """
        import pathlib, sys
        sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
        from above import SCALE
        scale = lambda: SCALE
    """,
}


def write_model(root, form, scale):
    files = {"net.py": IMPORTS[form], "config.py": f"SCALE = {scale}", "parts/__init__.py": ""}
    files |= dict.fromkeys(["parts/inner.py", "loose/leaf.py"], "from config import SCALE")
    write(root / "code", files | {"../above.py": f"SCALE = {scale}"})
    return load_object("code/net.py:scale", root)


@pytest.mark.parametrize("form", IMPORTS)
def test_two_models_each_import_their_own_neighbours(form, tmp_path):
    first, second = (write_model(tmp_path / str(scale), form, scale) for scale in (2, 3))
    assert (first(), second(), first()) == (2, 3, 2)


@pytest.mark.parametrize("form", IMPORTS)
def test_an_edited_neighbour_is_imported_again(form, tmp_path):
    first = write_model(tmp_path, form, 2)
    assert first() == 2
    assert load_object("code/net.py:scale", tmp_path) is first
    assert write_model(tmp_path, form, 3)() == 3


@pytest.mark.parametrize(("ours", "scale"), [("code", 7), ("elsewhere", 2)])
def test_the_program_s_own_module_is_shared_only_if_it_is_the_same_file(
    ours, scale, tmp_path, monkeypatch
):
    write(tmp_path, {f"{ours}/settings.py": ""})
    spec = importlib.util.spec_from_file_location("settings", tmp_path / ours / "settings.py")
    monkeypatch.setitem(sys.modules, "settings", module := importlib.util.module_from_spec(spec))
    module.SCALE = 7
    write(
        tmp_path / "code", {"net.v2.py": "from settings import SCALE", "settings.py": "SCALE = 2"}
    )
    assert load_object("code/net.v2.py:SCALE", tmp_path) == scale
    assert sys.modules["settings"] is module


TRIM = """
    import pathlib
    from hopline.nodes.levels import Gain

    class Trim(Gain):
        def build(self, inputs):
            import helper
            scale = helper.SCALE * float(pathlib.Path(__file__).with_name("scale.txt").read_text())
            return lambda x: x * scale
"""


def test_a_subclass_of_a_built_in_node_is_never_served_stale(tmp_path):
    for code, data in ((2, 1), (3, 1), (3, 2)):
        write(tmp_path, {"fx.py": TRIM, "helper.py": f"SCALE = {code}", "scale.txt": str(data)})
        y = load(tmp_path, "t: {type: 'fx.py:Trim'}").process([0.125], 8000)
        assert np.array_equal(y, [0.125 * code * data])


DECLARED = """
    import pathlib
    import hopline

    class Trim(hopline.TensorNode):
        table: pathlib.Path

        def fingerprint(self):
            return "1"

        def build(self, inputs):
            import helper
"""


@pytest.mark.parametrize("edited", ["fx.py", "helper.py", "deep/er.py", "table.txt", "unused.py"])
def test_a_fingerprint_covers_the_node_s_code_and_files(edited, tmp_path):
    files = {"fx.py": DECLARED, "helper.py": "from deep import er"}
    write(tmp_path, files | dict.fromkeys(["deep/er.py", "table.txt", "unused.py"], ""))

    def fingerprint():
        return fingerprint_of(load_object("fx.py:Trim", tmp_path)(table=tmp_path / "table.txt"))

    before = fingerprint()
    with (tmp_path / edited).open("a") as file:
        file.write("\n# edited")
    assert None not in (before, fingerprint())
    assert (fingerprint() == before) == (edited == "unused.py")


READING = """
    import pathlib
    import hopline

    class Trim(hopline.TensorNode):
        table: {annotation}

        def fingerprint(self):
            return "1"

        def build(self, inputs):
            {reading}
            return lambda x: x * gain
"""


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        ("pathlib.Path", "'{folder}'", "self.table / 'deep/gain.txt'"),
        ("tuple[pathlib.Path, ...]", "['{file}']", "self.table[0]"),
        ("dict[str, list[pathlib.Path]]", "{{a: ['{file}']}}", "self.table['a'][0]"),
        ("str", "'{file}'", "pathlib.Path(self.table)"),
    ],
)
def test_an_edit_to_any_file_of_a_parameter_takes_effect(annotation, value, path, tmp_path):
    source = READING.format(annotation=annotation, reading=f"gain = float(({path}).read_text())")
    value = value.format(folder=tmp_path / "data", file=tmp_path / "data/deep/gain.txt")
    for gain in (2, 5):
        write(tmp_path, {"fx.py": source, "data/deep/gain.txt": str(gain)})
        graph = load(tmp_path, f"t: {{type: 'fx.py:Trim', table: {value}}}")
        assert np.array_equal(graph.open(8000).push([0.125]), [0.125 * gain])
        assert fingerprint_of(graph.definition.nodes["t"].node) is not None


@pytest.mark.parametrize(
    ("reading", "is_cached"),
    [
        ("import importlib; importlib.import_module('dyn')", False),
        ("from importlib import import_module as load; load('dyn')", False),
        ("__import__('dyn')", False),
        ("exec(self.table)", False),
        ("import sys as system; system.path.insert(0, 'lib'); import inner", False),
        ("import torch; torch.load(self.table, weights_only=False)", False),
        ("import loader", False),
        ("import importlib.metadata, os, sys; os.path.join(sys.prefix); inputs.eval()", True),
    ],
)
def test_a_node_that_finds_its_code_as_it_runs_is_not_cached(reading, is_cached, tmp_path):
    source = READING.format(annotation="str", reading=reading)
    write(tmp_path, {"fx.py": source, "loader.py": "import runpy"})
    node = load_object("fx.py:Trim", tmp_path)(table="")
    assert (fingerprint_of(node) is not None) == is_cached


def test_a_node_with_a_folder_too_large_to_read_is_not_cached(tmp_path):
    write(tmp_path, {"fx.py": DECLARED, "data/large": ""})
    os.truncate(tmp_path / "data/large", 2**30 + 1)  # sparse, so it takes no room
    assert fingerprint_of(load_object("fx.py:Trim", tmp_path)(table=tmp_path / "data")) is None


def test_a_plug_in_that_was_edited_after_its_import_is_not_cached(tmp_path):
    write(tmp_path, {"effects/__init__.py": DECLARED, "effects/other.py": ""})
    script = """
        import pathlib, sys, time
        import effects

        def show():
            from hopline.graph.fingerprint import fingerprint_of
            print(fingerprint_of(effects.Trim(table=None)))

        if "--show-first" in sys.argv:
            show()
        time.sleep(0.05)  # file times are coarser than the clock
        with open(sys.argv[1], "a") as file:
            file.write("# edited")
        show()
    """

    def fingerprints(*arguments):
        command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output(
            command, cwd=tmp_path, env=environment, text=True
        ).splitlines()

    first, second = fingerprints("effects/other.py", "--show-first")
    assert len({first, second, "None"}) == 3
    assert fingerprints("effects/__init__.py", "--show-first") == [second, "None"]
    assert fingerprints("effects/__init__.py") == ["None"]  # before the first graph is loaded
