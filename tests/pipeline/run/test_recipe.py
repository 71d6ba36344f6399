"""A recipe's digest decides whether a folder's jobs are done again."""

import pytest

from hopline.errors import HoplineError
from hopline.graph import named_files
from hopline.run.recipe import Recipe, files_of
from hopline.serve.own_files import OwnFiles

from support.graphs import graph_file

NODE = """
import pathlib
import hopline

class Scale(hopline.HostNode):
    tables: {kind}
"""


@pytest.mark.parametrize("kind", ["pathlib.Path", "str"])
def test_it_follows_every_file_under_a_folder_parameter(kind, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(NODE.format(kind=kind))
    (table := tmp_path / "data/deep/gain.txt").parent.mkdir(parents=True)
    table.write_text("1")
    path = graph_file(tmp_path, f"a: {{type: 'own.py:Scale', tables: '{tmp_path / 'data'}'}}")
    recipe = Recipe(str(path), {})
    digests = [recipe.digest()]
    assert recipe.digest() == digests[0]
    table.write_text("2")
    digests.append(recipe.digest())
    table.rename(table.with_name("other.txt"))
    digests.append(recipe.digest())
    monkeypatch.setattr(named_files, "_MOST_FOLDER_ENTRIES", 1)
    digests += [recipe.digest(), recipe.digest()]
    assert len(set(digests)) == len(digests)


def test_a_graph_that_latest_runs_counts_with_its_code_weights_and_includes(tmp_path):
    ends = "input: {type: video_in}\n%s\noutput: {type: video_out}"
    (code := tmp_path / "own.py").write_text(NODE.format(kind="pathlib.Path"))
    (table := tmp_path / "gain.txt").write_text("1")
    scale = f"a: {{type: 'own.py:Scale', tables: '{table}'}}"
    part = graph_file(tmp_path, ends % scale, "part.yaml")
    graph_file(tmp_path, ends % "b: {type: graph, path: part.yaml}", "inner.yaml")
    graph_file(tmp_path, ends % "c: {type: latest, path: inner.yaml}", "middle.yaml")
    recipe = Recipe(str(graph_file(tmp_path, ends % "d: {type: latest, path: middle.yaml}")), {})
    assert {code, table, part} <= files_of(recipe.graph())
    for file, old, new in ((code, "import h", "import  h"), (table, "1", "2"), (part, "a:", "z:")):
        digest, served = recipe.digest(), OwnFiles(recipe.graph())
        assert recipe.digest() == digest and not served.warnings()
        file.write_text(file.read_text().replace(old, new) + "\n")
        assert recipe.digest() != digest
        assert served.warnings()[0].startswith(f"{file.name} changed after the server started")


def test_a_mistake_in_what_latest_is_given_names_its_own_line(tmp_path):
    nodes = "input: {type: video_in}\nslow: {type: latest, path: upscale, settings: {nope: 1}}"
    path = graph_file(tmp_path, f"{nodes}\noutput: {{type: video_out}}")
    with pytest.raises(HoplineError, match=r"graph\.yaml:4: node 'slow': .*no parameter"):
        Recipe(str(path), {}).digest()
