"""Graphs in which one node takes nearly all the time."""

from support.graphs import graph_file

MODELS = """
import time
import torch
import hopline

class Fir(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(1, 1, 9)

    def forward(self, x):
        return self.conv(torch.nn.functional.pad(x, (8, 0)))

class Oscillators(torch.nn.Module):
    '''It has no multiply-adds, so only a clock shows that it is heavy.'''

    def forward(self, x):
        y = x * torch.arange(1.0, 101.0)[None, :, None]
        for _ in range(4):
            y = y.sin().tanh() * 3
        return y.mean(1, keepdim=True)

class Sleeper(hopline.HostNode):
    '''Sleeps in every so many calls.'''

    seconds: float = 0.0
    every: int = 1

    def open(self, inputs):
        self.calls = 0

    def process(self, x):
        self.calls += 1
        time.sleep(0 if self.calls % self.every else self.seconds)
        return x

class SlowSleeper(Sleeper):
    '''The same, on a worker.'''

    slow = True
"""
FUSED = """
fir: {type: torch, module: "models.py:Fir"}
osc: {type: torch, module: "models.py:Oscillators"}
level: {type: gain, db: -3}
"""


def slow_graph(folder, nodes, head=""):
    (folder / "models.py").write_text(MODELS)
    return graph_file(folder, nodes, head=head)
