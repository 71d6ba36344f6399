"""New weights in a live run, through real PortAudio."""

import json
import subprocess
from contextlib import closing

import numpy as np
import pytest

from hopline.tools.bench.loopback import RATE, Loopback

from support.graphs import noise
from support.programs import forked_python, require

pytestmark = pytest.mark.loopback
PROGRAM = f"""
import json
import torch
import hopline
from hopline.tools import LiveRun

def scaling(gain):
    net = torch.nn.Conv1d(1, 1, 9, padding=4, bias=False)
    net.weight.data = gain * torch.eye(9)[4].reshape(1, 1, 9)
    return net

torch.save(scaling(-0.25).state_dict(), "later.pt")
build = hopline.GraphBuilder(hop="20ms")
heard = build.add("audio_in")
build.add("audio_out", heard, name="heard")
build.add("audio_out", build.add(scaling(0.5), heard, name="net"), name="made")
outputs = dict(heard="heard.npy", made="made.npy")
with LiveRun(build.build(), "mic", outputs, rate={RATE}, block=0.02, slack=0.2) as run:
    run.wait(0.5)
    run.load_weights("net", "later.pt")
    run.wait(0.5)
print(json.dumps(run.report()))
"""


def test_weights_change_between_two_hops_and_none_is_late(tmp_path):
    require("pulseaudio", "paplay")
    with closing(Loopback()) as loop, loop.speaking(noise(120 * RATE)):
        command = [*forked_python(), "-c", PROGRAM]
        report = json.loads(subprocess.check_output(command, env=loop.environment, cwd=tmp_path))
    heard, made = (np.load(tmp_path / f"{name}.npy")[0] for name in ("heard", "made"))
    change = int(np.flatnonzero(made != 0.5 * heard)[0])
    assert change > RATE / 4 and len(made) - change > RATE / 4
    assert np.array_equal(made[change:], -0.25 * heard[change:])
    assert report["late_hops"] == report["dropouts"] == 0
