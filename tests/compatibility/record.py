"""How the files in version1 were recorded. It needs the code of commit 6ed0b1e to be installed:

    PYTHONPATH=tests python tests/compatibility/record.py EMPTY_FOLDER

The files stand for what users have stored, so never record them again to make a test pass.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from typer.testing import CliRunner

import hopline
from hopline.models import storage
from hopline.models.flow.tasks import FlowConfig
from hopline.models.video.upscaler import Upscaler, UpscalerConfig
from hopline.tools.cli import app
from hopline.tools.train.trainer import Trainer

from support import version1
from support.programs import hopline_command
from support.version1 import FOLDER, RATE


def record_states(folder, outputs):
    (folder / "state").mkdir()
    events = {}
    for name in version1.GRAPH_STATES:
        before, after = version1.graph_signal(name)
        with version1.open_graph(name) as stream:
            stream.push(before)
            if name == "own":  # so that the state holds a parameter in the middle of its ramp
                stream.set("drive", 1)
                stream.push(before[:100])
            (folder / f"state/{name}.npz").write_bytes(stream.save_state())
            head, tail = stream.push(after), stream.flush()
        if isinstance(head, list):
            events[name] = [dataclasses.asdict(event) for event in head + tail]
        else:
            outputs[name] = np.concatenate([head, tail]).astype("f" if name == "own" else "f2")
    (folder / "events.json").write_text(json.dumps(events, indent=2) + "\n")

    with hopline.load(FOLDER / "reflecting.yaml").open(RATE) as stream:
        stream.push(version1.excerpt()[:1003])
        (folder / "state/reflecting.npz").write_bytes(stream.save_state())

    before, after = version1.model_signal()
    for name in version1.MODEL_STATES:
        stream = version1.model_stream(name)
        stream(before)
        (folder / f"state/{name}.npz").write_bytes(stream.save_state())
        outputs[name] = np.concatenate([stream(after), stream.flush()], -1)


def record_call(folder):
    with version1.open_call() as stream:
        stream.push(version1.call_signal(0))
        (folder / "state/call.npz").write_bytes(stream.save_state())
        np.save(folder / "call.npy", stream.push(version1.call_signal(1))["clean_picture"])


def record_training(folder):
    """Keeps the checkpoint of step 50, as a run that was killed soon after would have."""
    save = Trainer._save

    def save_and_keep(trainer, checkpoint):
        save(trainer, checkpoint)
        if trainer.done["predictor"] == 50:
            shutil.copy(checkpoint, folder)

    config = FlowConfig(channels=8, bands=6, width=8, blocks=1, flow_channels=4)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        version1.write_training_data(Path(work))
        Path("start.safetensors").write_bytes(storage.serialise(storage.flow_model(config)))
        with mock.patch.object(Trainer, "_save", save_and_keep):
            done = CliRunner().invoke(app, [*map(str, version1.TRAINING)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        shutil.copy("trained.safetensors", folder)


def record_weights(folder, outputs):
    trained = hopline.load("denoise", model=str(folder / "trained.safetensors"))
    outputs["trained"] = trained.process(version1.excerpt(), RATE)
    upscaler = Upscaler(UpscalerConfig(channels=8))
    with torch.no_grad():
        for parameter in upscaler.parameters():  # some start as zeros, which would hide the rest
            parameter += 0.05 * torch.randn_like(parameter)
    (folder / "upscale.safetensors").write_bytes(storage.serialise(upscaler))
    outputs["upscale"] = version1.upscaled(folder / "upscale.safetensors")


def record_files(folder, outputs):
    for port, output in (
        hopline.load(FOLDER / "graph.yaml").process(version1.excerpt(), RATE).items()
    ):
        outputs[f"graph-{port}"] = output

    exported = folder / "exported.onnx"
    hopline_command("export", FOLDER / "exported.yaml", "--rate", RATE, "-o", exported)
    outputs["exported"] = version1.run_exported(exported, version1.excerpt())[1]

    run = folder / "folder"
    run.mkdir()
    version1.write_wav(run / "takes/a.wav", version1.excerpt())
    hopline_command(*version1.FOLDER_RUN, cwd=run)

    hopline_command("run", "encode", "-i", run / "takes/a.wav", "-o", folder / "speech.hop")
    hopline_command("run", "decode", "-i", folder / "speech.hop", "-o", folder / "decoded.wav")


if __name__ == "__main__":
    target, recorded = Path(sys.argv[1]).absolute(), {}
    warnings.simplefilter("ignore", hopline.HoplineWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    record_states(target, recorded)
    record_call(target)
    record_training(target)
    record_weights(target, recorded)
    record_files(target, recorded)
    np.savez_compressed(target / "outputs.npz", **recorded)
