"""What a release stored opens, whole, in every later one.

The files in version1 come from commit 6ed0b1e. If a test here fails, write a migration.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.signal import stft

import hopline
from hopline.models import storage
from hopline.models.header import shipped_models
from hopline.tools.train.optimiser import Optimiser

from support import version1
from support.commands import invoke
from support.programs import hopline_command
from support.streams import assert_close
from support.version1 import FOLDER, RATE, read_wav

RECORDED = np.load(FOLDER / "outputs.npz")


def saved_state(name):
    return (FOLDER / f"state/{name}.npz").read_bytes()


def going_on(name, backend="native"):
    """What a stream gives, in its push and its flush, once it has loaded the state."""
    with version1.open_graph(name, backend) as stream:
        stream.load_state(saved_state(name))
        return stream.push(version1.graph_signal(name)[1]), stream.flush()


def assert_sounds_alike(found, wanted, rate, decibels=-24):
    """Shipped graphs may be corrected, as by a filter against DC, which moves phases a little.
    So this compares spectrograms: of the whole, and of the start, where lost state shows most.
    """
    assert found.shape == wanted.shape
    for end in (rate // 10, None):
        ours, theirs = (
            abs(stft(x[:end].astype("f"), nperseg=rate // 50)[2]) for x in (found, wanted)
        )
        assert np.linalg.norm(ours - theirs) < 10 ** (decibels / 20) * np.linalg.norm(theirs)


def test_a_graph_file_gives_what_it_gave():
    outputs = hopline.load(FOLDER / "graph.yaml").process(version1.excerpt(), RATE)
    assert list(outputs) == ["output", "wet"]
    for port, output in outputs.items():
        assert_close(output, RECORDED[f"graph-{port}"])


def test_weights_of_a_speech_model_give_what_they_gave():
    graph = hopline.load("denoise", model=str(FOLDER / "trained.safetensors"))
    assert_sounds_alike(graph.process(version1.excerpt(), RATE), RECORDED["trained"], RATE)


def test_weights_of_a_video_model_give_what_they_gave():
    found = version1.upscaled(FOLDER / "upscale.safetensors")
    assert found.shape == RECORDED["upscale"].shape
    assert abs(found.astype(int) - RECORDED["upscale"]).max() <= 1


def test_training_resumes_from_a_checkpoint_and_ends_where_it_ended(tmp_path, monkeypatch):
    """The start is the finished model here, so a run that ignored the checkpoint would end far off."""
    version1.write_training_data(tmp_path)
    shutil.copy(FOLDER / "trained.safetensors", tmp_path / "start.safetensors")
    checkpoint = shutil.copy(FOLDER / "trained.safetensors.checkpoint", tmp_path)
    halfway = torch.load(checkpoint, weights_only=True)["model"]
    monkeypatch.chdir(tmp_path)
    invoke(*version1.TRAINING)
    found, wanted = (load_file(folder / "trained.safetensors") for folder in (tmp_path, FOLDER))

    def distance(weights):
        names = [name for name in wanted if name.startswith("predictor") and "weight" in name]
        return torch.cat([(weights[name] - wanted[name]).flatten() for name in names]).norm()

    assert distance(found) < 0.2 * distance(halfway)


@pytest.mark.parametrize(
    "name",
    [
        *("denoise-16k", "denoise-48k", "dereverb", "postfilter", "gate"),
        *(pytest.param(name, marks=pytest.mark.long) for name in ("denoise-fast", "podcast")),
    ],
)
def test_a_shipped_graph_goes_on_from_its_state(name):
    rate = version1.GRAPH_STATES[name][1]
    assert_sounds_alike(np.concatenate(going_on(name)), RECORDED[name], rate)


def test_a_stream_that_went_on_with_a_former_model_saves_and_loads_again():
    before, after = version1.graph_signal("denoise-48k")
    with version1.open_graph("denoise-48k") as stream, version1.open_graph("denoise-48k") as other:
        other.push(before)
        todays = other.save_state()
        stream.load_state(saved_state("denoise-48k"))
        former = stream.save_state()
        wanted = other.push(after), stream.push(after)
        stream.load_state(todays)
        other.load_state(former)
        assert_close(stream.push(after), wanted[0])
        assert_close(other.push(after), wanted[1])


@pytest.mark.long
def test_a_call_goes_on_with_the_video_model_that_it_had():
    with version1.open_call() as stream:
        stream.load_state(saved_state("call"))
        found = stream.push(version1.call_signal(1))["clean_picture"]
    wanted = np.load(FOLDER / "call.npy")
    assert found.shape == wanted.shape == (3, 16, 24, 3)
    assert abs(found.astype(int) - wanted).max() <= 1


def test_a_checkpoint_of_the_task_denoise_goes_on_with_the_16_khz_model(tmp_path, monkeypatch):
    """Twice, since the first run writes the checkpoint anew in today's format."""
    version1.write_training_data(tmp_path)
    model = storage.load(shipped_models()["denoise-16k"])
    checkpoint = {
        "version": 1,
        "started_with": "denoise --size small --backbone conv --seed 0",
        "done": {"predictor": 50, "polish": 0, "flow": 0},
        "model": model.state_dict(),
        "optimisers": [Optimiser(part).state_dict() for part in (model.predictor, model.flow)],
    }
    torch.save(checkpoint, tmp_path / "denoise.safetensors.checkpoint")
    train = ("train", "denoise", "--speech", "speech", "--noise", "noise", "--batch", 1, "--force")
    monkeypatch.chdir(tmp_path)
    for steps in (51, 52):
        invoke(*train, "--steps", steps, "--polish-steps", 0, "--flow-steps", 0)
    trained = storage.load(tmp_path / "denoise.safetensors")
    assert trained.config == model.config
    assert 0 < (trained.predictor.head.weight - model.predictor.head.weight).abs().max() < 0.01


@pytest.mark.parametrize("name", ["vad", "keywords"])
def test_a_detector_finishes_the_event_that_began_before_its_state_was_saved(name):
    head, tail = going_on(name)
    (found,), (wanted,) = head + tail, json.loads((FOLDER / "events.json").read_text())[name]
    assert (found.type, found.text) == (wanted["type"], wanted["text"])
    assert (found.start, found.end) == pytest.approx((wanted["start"], wanted["end"]), abs=0.05)


@pytest.mark.parametrize("backend", ["native", "onnx", "torch"])
def test_a_graph_of_your_own_nodes_goes_on_from_its_state_on_any_backend(backend):
    assert_close(np.concatenate(going_on("own", backend)), RECORDED["own"])


@pytest.mark.parametrize("name", version1.MODEL_STATES)
def test_a_model_goes_on_from_its_state(name):
    stream, wanted = version1.model_stream(name), RECORDED[name]
    stream.load_state(saved_state(name))
    found = np.concatenate([stream(version1.model_signal()[1]), stream.flush()], -1)
    assert found.shape == wanted.shape
    # Version 1 padded with zeros where the model reflects, so its last two frames were wrong.
    right = slice(-2 if name == "CentredStft" else None)
    assert_close(found[..., right], wanted[..., right])


def test_a_program_for_an_exported_file_runs_the_old_one_and_a_new_one(tmp_path):
    hopline_command("export", FOLDER / "exported.yaml", "--rate", RATE, "-o", tmp_path / "new.onnx")
    old, from_old = version1.run_exported(FOLDER / "exported.onnx", version1.excerpt())
    new, from_new = version1.run_exported(tmp_path / "new.onnx", version1.excerpt())
    assert_close(from_old, RECORDED["exported"])
    assert_close(from_new, RECORDED["exported"])
    for part in ("inputs", "outputs", "state"):
        assert old[part][0].keys() <= new[part][0].keys()


@pytest.mark.long
def test_a_bitstream_decodes_to_what_it_did(tmp_path):
    hopline_command("run", "decode", "-i", FOLDER / "speech.hop", "-o", tmp_path / "speech.wav")
    assert_sounds_alike(read_wav(tmp_path / "speech.wav"), read_wav(FOLDER / "decoded.wav"), RATE)


def test_a_receipt_tells_a_folder_runs_own_output_from_an_edited_one(tmp_path):
    for name in ("kept", "edited"):
        shutil.copytree(FOLDER / "folder", tmp_path / name)
    hopline_command(*version1.FOLDER_RUN, cwd=tmp_path / "kept")
    assert_close(read_wav(tmp_path / "kept/clean/a.wav"), version1.excerpt(), 1e-3)

    version1.write_wav(edited := tmp_path / "edited/clean/a.wav", np.full(100, 0.5))
    hopline_command(*version1.FOLDER_RUN, cwd=tmp_path / "edited", status=1)
    assert len(read_wav(edited)) == 100
