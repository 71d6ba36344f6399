"""What `hopline export` refuses, checks and leaves alone."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import hopline
from hopline.export import c_text, check, toolchain
from hopline.models import credits
from hopline.models.header import shipped_models

from support.commands import invoke
from support.exported import export_c
from support.graphs import graph_file


@pytest.fixture
def graph(tmp_path):
    return graph_file(tmp_path, "a: {type: gain, db: -20}", "quiet.yaml")


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def test_every_node_that_needs_python_is_refused_by_name(tmp_path):
    with pytest.raises(hopline.HoplineError) as caught:
        export_c("binaural", tmp_path / "c")
    assert "(pose) is a host node" in str(caught.value) and "use `delay` and `gain`" in str(caught.value)  # fmt: skip
    for name, problem in [("vad", "gives events"), ("upscale", "takes video")]:
        with pytest.raises(hopline.HoplineError, match=f"node '.*' {problem}"):
            export_c(name, tmp_path / "c")
    assert not contents(tmp_path)


def test_it_replaces_only_its_own_files_and_only_if_forced(graph, tmp_path):
    (tmp_path / "example.c").write_text("mine")
    (tmp_path / "hopline_quiet_example.c").write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(hopline.HoplineError, match="already exists"):
        export_c(graph, tmp_path)
    assert contents(tmp_path) == before
    export_c(graph, tmp_path, "--force", "--no-check")
    after = contents(tmp_path)
    assert len(after) == len(before) + 4
    assert [path.name for path in before if before[path] != after[path]] == ["hopline_quiet_example.c"]  # fmt: skip
    for form in ("c", "ladspa"):
        with pytest.raises(
            hopline.HoplineError, match=r"cannot make the folder|a file of the graph"
        ):
            invoke("export", graph, "--format", form, "-o", graph, "--force")
    assert contents(tmp_path) == after


@pytest.mark.parametrize("output", [("--format", "c", "-o", "new/folder"), ("-o", "quiet.so")])
def test_an_export_that_fails_its_check_leaves_nothing(output, graph, tmp_path, monkeypatch):
    truth = check._through_graph
    monkeypatch.setattr(check, "_through_graph", lambda *given: 1.01 * truth(*given))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hopline.RunError, match=r"differs from the graph by 0\.01"):
        invoke("export", graph, *output)
    assert [*contents(tmp_path)] == [graph]


@pytest.mark.parametrize("form", ["c", "ladspa", "onnx"])
def test_a_dash_is_not_taken_for_a_name(form, graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hopline.HoplineError, match="cannot go to standard output"):
        invoke("export", graph, "--format", form, "-o", "-")
    assert [*contents(tmp_path)] == [graph]


def test_a_full_disk_leaves_the_old_export(graph, tmp_path, monkeypatch):
    before, write = contents(export_c(graph, tmp_path, "--no-check")), Path.write_bytes

    def fills_up(path, content):
        if "NOTICE" in path.name:
            raise OSError(28, os.strerror(28))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fills_up)
    with pytest.raises(hopline.RunError, match="No space left"):
        export_c(graph, tmp_path, "--no-check", "--force", "--set", "a.db=-3")
    assert contents(tmp_path) == before


def test_without_a_compiler_c_is_written_unchecked_and_a_plugin_is_refused(graph, tmp_path, monkeypatch):  # fmt: skip
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None)
    assert "not checked" in invoke("export", graph, "--format", "c", "-o", tmp_path / "c").output
    with pytest.raises(hopline.HoplineError, match=r"needs a C compiler.*\n.*ziglang"):
        invoke("export", graph, "-o", tmp_path / "quiet.so")


def test_names_become_distinct_identifiers():
    names = ["int", "9", "é", "è", "降噪", "??", "*/", "a" * 300, "a" * 301, "denoise-fast"]
    found = [c_text.identifier(name) for name in names]
    assert len(set(found)) == len(names) and found[-1] == "hopline_denoise_fast"
    assert all(x.isascii() and x.isidentifier() and len(x) < 50 for x in found)


def test_credits_follow_the_weights_content(tmp_path):
    for path in shipped_models().values():
        assert f"Weights: {path.stem}," in (text := credits.notice([path]))
        assert "Licence: Apache-2.0\n" in text and "| Credit |" in text and "](" not in text
    copy = Path(shutil.copy(shipped_models()["dereverb"], tmp_path / "best.safetensors"))
    assert "OpenAIR" in credits.notice([copy]) and "LibriVox" in credits.notice([copy])
    copy.write_bytes(copy.read_bytes()[:-1] + b"?")
    assert "Licence:" not in credits.notice([copy]) and "best.safetensors" in credits.notice([copy])


def test_an_onnx_file_states_its_rate_hop_and_delay(tmp_path):
    path = graph_file(tmp_path, "a: {type: stft, window: 64, hop: 16}\nb: {type: istft}")
    invoke("export", path, "--rate", 8000, "-o", tmp_path / "a.onnx")
    stated = {each.key: each.value for each in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert (stated["rate"], stated["hop"], stated["delay"]) == ("8000", "16", "48")
    assert json.loads(stated["hopline"])["version"] == 1 and "Apache" in stated["notice"]
