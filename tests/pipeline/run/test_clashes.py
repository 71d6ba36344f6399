"""No run writes over what it reads, and a misspelt port is no file's name."""

import os
import subprocess
from pathlib import Path

import pytest

import hopline
from hopline.run.binding import bind
from hopline.run.clashes import refuse_clashes

from support.graphs import graph_file, noise
from support.programs import HOPLINE, encode


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "redirected"),
    [
        ("-i - -o take.wav", "stdin"),
        ("-i - -o out.wav --report take.wav", "stdin"),
        ("-i take.wav -o -", "stdout"),
    ],
)
def test_an_input_is_not_replaced_through_a_redirect(line, redirected):
    before = Path(encode("take.wav", noise(999), 16000)).read_bytes()
    with Path("take.wav").open("rb" if redirected == "stdin" else "ab") as file:
        command = [*HOPLINE, "run", "copy", *line.split(), "--force"]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, **{redirected: file})
    assert done.returncode == 2 and "is an input too" in done.stderr
    assert Path("take.wav").read_bytes() == before


@pytest.mark.parametrize("name", ["take.wav", "graph.yaml", "inner.yaml", "node.py", "table.bin"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_nothing_that_a_run_reads_is_written_under_another_name(name, link, tmp_path):
    Path("take.wav").touch()
    Path("table.bin").touch()
    Path("node.py").write_text("import hopline\nclass Mine(hopline.HostNode):\n    table: str\n")
    graph_file(tmp_path, f"n: {{type: 'node.py:Mine', table: {tmp_path}/table.bin}}", "inner.yaml")
    graph = hopline.load(graph_file(tmp_path, "inner: {type: graph, path: inner.yaml}"))
    link(name, "other.wav")
    for sinks, records in ((["other.wav"], []), (["out.wav"], ["other.wav"])):
        with pytest.raises(hopline.HoplineError, match="Write to another name"):
            refuse_clashes(graph, {"input": "take.wav"}, sinks, records)
    refuse_clashes(graph, {"input": "take.wav"}, ["out.wav"], ["run.json"])


def test_two_names_of_one_new_file_are_refused():
    Path("link.wav").symlink_to("out.wav")
    with pytest.raises(hopline.HoplineError, match="given for two outputs"):
        refuse_clashes(hopline.load("copy"), {"input": "mic"}, ["out.wav"], ["link.wav"])


def test_an_unknown_port_is_refused_and_a_path_with_an_equals_sign_is_not():
    graph = hopline.load("denoise")
    for target in ("stft=spec.npy", "ouptut=out.wav", "Clean 1=out.wav"):
        with pytest.raises(hopline.HoplineError, match="names none of the graph's ports"):
            bind(graph, target, "output")
    for target in ("./a=b.wav", "takes/day=1/a.wav", "udp://127.0.0.1:5000?ttl=1"):
        assert bind(graph, target, "output") == {"output": target}
    Path("a=b.wav").touch()
    assert bind(graph, "a=b.wav", "input") == {"input": "a=b.wav"}
