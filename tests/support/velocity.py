"""Small velocity networks, and a solver loop that shares no code with Hopline's."""

import torch
import torch.nn.functional as F
from torch import nn

import hopline


class Samples(nn.Module):
    """Takes (batch, channels, time), and as many conditions as it is made for."""

    def __init__(self, conditions=1, width=6):
        super().__init__()
        self.read = nn.Conv1d(1 + conditions, width, 5)
        self.time = nn.Linear(1, width)
        self.write = nn.Conv1d(width, 1, 3, dilation=2)

    def forward(self, x, t, *conditions):
        assert t.shape == x.shape[:1]
        h = self.read(F.pad(torch.cat([x, *conditions], 1), (4, 0)))
        return self.write(F.pad((h + self.time(t[:, None])[..., None]).tanh(), (4, 0))) - 2 * x


class Spectra(nn.Module):
    """Takes complex (batch, time, 17 bins), and a spectrum or its magnitudes."""

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(34, 8, batch_first=True), nn.Linear(8, 17)

    def forward(self, x, t, given):
        h = self.rnn(torch.cat([x.real, given.abs()], -1))[0]
        return given - x * self.head(h + t[:, None, None]).sigmoid()


class Pictures(nn.Module):
    """Takes (batch, 3, height, width), or with `clips`, (batch, 3, time, height, width)."""

    def __init__(self, clips=False):
        super().__init__()
        self.clips, self.time = clips, nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 3))
        self.conv = (
            nn.Conv3d(6, 3, (2, 3, 3), padding=(0, 1, 1)) if clips else nn.Conv2d(6, 3, 3, 1, 1)
        )

    def forward(self, x, t, picture):
        both, shift = torch.cat([x, picture], 1), self.time(t[:, None])[..., None, None]
        if self.clips:
            both, shift = F.pad(both, (0, 0, 0, 0, 1, 0)), shift[..., None]
        return (self.conv(both) + shift).sigmoid() - x


def seeded(make, *args, **options):
    torch.manual_seed(0)
    return make(*args, **options).eval()


@torch.no_grad()
def plain_loop(velocity, x, conditions, solver="euler", steps=4, skip=0.0):
    def slope(x, t):
        return velocity(x, torch.full((len(x),), t), *conditions)

    size = (1 - skip) / steps
    for step in range(steps):
        t = skip + step * size
        first = slope(x, t)
        if solver == "euler":
            x = x + size * first
        elif solver == "midpoint":
            x = x + size * slope(x + size / 2 * first, t + size / 2)
        elif solver == "heun":
            x = x + size / 2 * (first + slope(x + size * first, t + size))
        else:  # Ralston's rule
            x = x + size / 4 * (first + 3 * slope(x + 2 * size / 3 * first, t + 2 * size / 3))
    return x


RALSTON = {"rows": [[], [2 / 3]], "weights": [0.25, 0.75]}


def sound_graph(network, steps=4, delay=None, **settings):
    """Its `steps` is a parameter of the graph."""
    build = hopline.GraphBuilder()
    steps = build.param("steps", steps)
    made = build.add("flow", build.add("audio_in"), velocity=network, steps=steps, **settings)
    if delay:
        made = build.add("delay", made, time=delay)
    build.add("audio_out", made, name="output")
    return build.build()
