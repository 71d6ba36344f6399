"""Folders of files, and a node that stops half way through each until it is let go."""

from pathlib import Path

from support.graphs import graph_file, noise
from support.programs import encode

_HELD = """
import os, pathlib, time, hopline

class Held(hopline.HostNode):
    def open(self, inputs):
        self.calls = 0

    def process(self, x):
        folder, self.calls = pathlib.Path(__file__).parent, self.calls + 1
        while self.calls == 2 and (folder / "hold").exists():
            (folder / f"{os.getpid()}.held").touch()
            time.sleep(0.02)
        return x
"""


def write_inputs(folder, count):
    folder.mkdir()
    for number in range(count):
        encode(folder / f"{number}.wav", noise(5 * 16000, seed=number), 16000)


def held_graph(folder):
    (folder / "held.py").write_text(_HELD)
    (folder / "hold").touch()
    return graph_file(folder, "held: {type: held.py:Held}")


def held_processes(folder):
    return [int(path.stem) for path in folder.glob("*.held")]


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def files_in(folder):
    paths = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if ".hopline" not in path.parts)
