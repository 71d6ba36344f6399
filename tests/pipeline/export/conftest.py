from types import SimpleNamespace

import pytest

import hopline

from support.exported import Exported, export_c
from support.graphs import graph_file

OWN_CODE = '''
import torch
from torch import nn

import hopline


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down = nn.Conv1d(1, 4, 17, 8, padding=8, padding_mode="reflect")
        self.memory = nn.GRU(4, 4, batch_first=True)
        self.up = nn.ConvTranspose1d(4, 1, 16, 8, padding=4)

    def forward(self, x):
        return self.up(self.memory(self.down(x).mT)[0].mT)


class Drive(hopline.TensorNode):
    größe: hopline.Live[float] = 2.5
    """It ends a comment */ and holds "quotes", $name, a trigraph and hopline_graph??/"""

    def output_specs(self, inputs):
        return inputs["in"]

    def build(self, inputs):
        return lambda x: (x * self.live("größe", x)).tanh()
'''
OWN_NODES = """
    input: {type: audio_in}
    int:    {type: resample, rate: 16000, keep_offset: true}
    2-net:  {type: torch, module: "own.py:Net"}
    é:      {type: "own.py:Drive"}
    back:   {type: resample, like: input}
    level:  {type: gain, db: $gain}
    switch: {type: bypass, from: {wet: level, dry: input}, enabled: $bypass}
"""


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """A user's model and node between two resamplers, in stereo. Every name is awkward in C."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.py").write_text(OWN_CODE)
    path = graph_file(folder, OWN_NODES, '"9 lives" é.yaml', "params: {gain: -7, bypass: false}\n")
    options = ["--rate", 44100, "--channels", 2]
    return SimpleNamespace(path=path, graph=hopline.load(path), rate=44100, options=options)


@pytest.fixture(scope="session")
def own_c(own):
    name = '9*/b"??/\\\n$name'
    return Exported(export_c(own.path, own.path.parent / "c", *own.options, "--name", name))
