"""A recipe's digest decides whether a folder's jobs are done again."""

import pytest

from hopline.graph import named_files
from hopline.run.recipe import Recipe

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
