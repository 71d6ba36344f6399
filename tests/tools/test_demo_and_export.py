"""These commands replace nothing of the user's."""

import pytest
from PIL import Image

import hopline

from support.commands import invoke
from support.graphs import graph_file, noise
from support.programs import encode


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.long
def test_the_demo_replaces_only_what_it_wrote(tmp_path, monkeypatch):
    folder = tmp_path / "demo"

    def demo(seed, *options):
        """Another clip stands for another release, whose files all differ."""
        encode(clip := tmp_path / f"{seed}.wav", noise(4000, seed=seed), 16000)
        monkeypatch.setattr("hopline.tools.commands.demo.CLIP", clip)
        invoke("demo", "-o", folder, *options)
        return contents(folder)

    first, second = demo(0), demo(1)
    assert len(first) == 3 and all(first[name] != second[name] for name in first)
    (folder / "spectrogram.png").unlink()
    assert demo(1) == second
    for seed, name in enumerate(second, 2):
        if name.endswith(".png"):
            Image.new("RGB", (8, 8)).save(folder / name)
        else:
            (folder / name).write_bytes(b"the only copy")
        mine = contents(folder)
        with pytest.raises(hopline.HoplineError, match=r"exists.*\n.*--force"):
            demo(seed)
        assert contents(folder) == mine
        assert demo(seed + 10, "--force")[name] != mine[name]


def test_an_export_never_replaces_its_graph(tmp_path):
    graph = graph_file(tmp_path, "a: {type: gain}")
    before = contents(tmp_path)
    with pytest.raises(hopline.HoplineError, match="a file of the graph"):
        invoke("export", graph, "-o", graph, "--force")
    assert contents(tmp_path) == before
