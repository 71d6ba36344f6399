"""Training the shipped models, for a few steps on a few seconds."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hopline
from hopline.models import storage
from hopline.models.header import read_header, shipped_models
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono
from hopline.tools.train.tableau import LearnedTableau
from hopline.tools.train.tasks import TASKS, graph_of

from support.graphs import noise, tone
from support.programs import encode

DATA = {
    "speech": "speech",
    "noise": "noise",
    "sofa": "head.sofa",
    "video": "video",
    "words": "words",
}
BRIEFLY = ("--batch", 2, "--device", "cpu")


def data_for(task):
    return [word for name in TASKS[task].recipe.needs for word in (f"--{name}", DATA[name])]


def changed(before, after):
    old, new = load_file(before), load_file(after)
    return {name.partition(".")[0] for name in old if not torch.equal(old[name], new[name])}


@pytest.mark.long
@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"keywords", "video-denoise-unet"}))
def test_any_shipped_model_is_fine_tuned_and_used_by_path(task, command, tmp_path):
    _, *later = TASKS[task].recipe.stages
    steps = ["--steps", 2, *(x for name in later for x in (f"--{name.replace('_', '-')}-steps", 1))]
    if task == "dereverb":
        steps += ["--rooms", "rooms"]
    path = tmp_path / "mine.safetensors"
    command("train", task, "--from", task, *data_for(task), *steps, *BRIEFLY, "-o", path)
    assert changed(shipped_models()[task], path)
    graph = hopline.load(graph_of(storage.load(path)), model=str(path))
    assert {str(path)} == {
        each.node.model for each in graph.definition.nodes.values() if hasattr(each.node, "model")
    }
    assert storage.load(path).config == storage.load(shipped_models()[task]).config


@pytest.mark.parametrize(
    ("task", "data"),
    [
        ("vocode", ["--speech", "speech"]),
        ("binaural", ["--pairs", "pairs"]),
        ("upscale", ["--video", "video"]),
    ],
)
def test_training_starts_from_nothing_and_takes_recorded_pairs(task, data, command, tmp_path):
    later_stages = () if task == "upscale" else ("--polish-steps", "--flow-steps")
    for first, later in ((0, 0), (2, 1)):
        steps = ["--steps", first, *(word for option in later_stages for word in (option, later))]
        command("train", task, *data, *steps, *BRIEFLY, "-o", tmp_path / f"{first}.safetensors")
    assert changed(tmp_path / "0.safetensors", tmp_path / "2.safetensors")


@pytest.mark.long
def test_you_can_train_your_own_words(command, tmp_path):
    path, length = tmp_path / "mine.safetensors", ("--steps", 120, "--batch", 16)
    command("train", "keywords", *data_for("keywords"), *length, "--device", "cpu", "-o", path)
    x = np.concatenate([np.pad(tone(hertz, 16000, 0.4, 0.1), 16000) for hertz in (2020, 310)])
    events = hopline.load("keywords", model=str(path), threshold=0.6).process(
        x + noise(len(x), level=1e-3), 16000
    )
    assert list(dict.fromkeys(event.text for event in events)) == ["high", "low"]


def test_a_stopped_run_resumes_to_the_same_weights(command, tmp_path):
    def train(name, flow_steps, *more):
        steps = ("--steps", 2, "--polish-steps", 1, "--flow-steps", flow_steps, "--batch", 1)
        output = ("-o", tmp_path / name, "--force")
        command("train", "denoise", *data_for("denoise"), *steps, "--device", "cpu", *output, *more)
        return (tmp_path / name).read_bytes()

    stopped = train("a.safetensors", 0)
    assert stopped != train("a.safetensors", 2) == train("b.safetensors", 2)
    with pytest.raises(hopline.HoplineError, match="was started with"):
        train("a.safetensors", 2, "--seed", 1)
    model = f"model={tmp_path / 'a.safetensors'}"
    done = command("eval", "denoise", "--quick", "--clean", "speech", "--set", model, "--json")
    assert 1 < json.loads(done.stdout)["output"]["pesq"] < 4.64


def test_a_run_resumes_only_with_the_same_inputs(command, material, tmp_path):
    speech, output, start = tmp_path / "speech", tmp_path / "out", tmp_path / "start"
    shutil.copytree(material / "speech", speech)
    shutil.copy(shipped_models()["vad"], start)

    def train(*changes):
        data = ("--speech", speech, "--noise", "noise", "--from", start)
        command("train", "vad", *data, "--steps", 2, *BRIEFLY, "-o", output, "--force", *changes)
        return output.read_bytes()

    def refused(message, *changes):
        with pytest.raises(hopline.HoplineError, match=message):
            train(*changes)

    first = train()
    (speech / "notes.txt").write_text("no part of the data")
    assert train() == train("--speech", "speech") == first
    refused("something else under --batch", "--batch", 3)
    refused("past the 1 asked for", "--steps", 1)
    refused("an input too", "-o", start)
    encode(speech / "b.flac", tone(200, 16000), 16000)
    refused("something else under --speech")
    (speech / "b.flac").replace(speech / "<a>.flac")
    start.write_bytes(first)
    refused("something else under --from and --speech")
    assert output.read_bytes() == first


def test_a_card_that_torch_cannot_use_is_left_alone(command, tmp_path, monkeypatch):
    monkeypatch.setattr("hopline.gpu.identity", lambda: "an old card")
    monkeypatch.setattr("hopline.gpu.why_unusable", lambda: "no kernel image")
    train = ("train", "vad", *data_for("vad"), "--steps", 1, "--batch", 1, "-o", tmp_path / "out")
    with pytest.raises(hopline.HoplineError, match="cannot train on cuda: no kernel image"):
        command(*train, "--device", "cuda")
    with pytest.warns(hopline.HoplineWarning, match="no kernel image, so this trains on the CPU"):
        assert "Training on cpu" in command(*train).stderr


@pytest.mark.long
def test_the_same_command_runs_under_torchrun(command, material, tmp_path):
    steps = ("--steps", 2, "--polish-steps", 0)
    arguments = ["train", "rephase", "--from", "rephase", "--speech", "speech", *steps, *BRIEFLY]
    two_processes = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *two_processes,
        "-m",
        "hopline.tools",
    ]
    done = subprocess.run(
        list(map(str, [*launcher, *arguments, "-o", tmp_path / "two.safetensors"])),
        cwd=material,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0 and done.stderr.count("Wrote") == 1, done.stderr
    command(*arguments, "-o", tmp_path / "one.safetensors")
    one, two, start = (
        load_file(path)["flow.head.weight"]
        for path in (
            tmp_path / "one.safetensors",
            tmp_path / "two.safetensors",
            shipped_models()["rephase"],
        )
    )
    assert (two - one).norm() > 0.05 * (one - start).norm()  # the second process's data counted


def test_a_learned_tableau_starts_as_eulers_and_stays_a_valid_one():
    first = LearnedTableau(4)()
    assert first.rows[3] == pytest.approx((0.25,) * 3)
    assert first.weights == pytest.approx((0.25,) * 4)
    for _ in range(20):
        times = [sum(row) for row in LearnedTableau(6)(torch.randn(3, 2)).rows]
        assert times == sorted(times) and times[-1] <= 0.85 + 1e-6


def test_a_solver_is_learned_for_a_frozen_model(command, tmp_path, monkeypatch):
    monkeypatch.setattr("hopline.tools.train.tableau._TRIALS", 1)
    path = tmp_path / "solved.safetensors"
    options = ("--from", "widen", "--speech", "speech", "--calls", 3, "--steps", 3)
    said = command("train", "solver", *options, *BRIEFLY, "-o", path).stderr
    ours, eulers = map(float, re.search(r"Loss ([\d.]+), and Euler's ([\d.]+\d)", said).groups())
    config = read_header(path)[1]
    assert not changed(shipped_models()["widen"], path)
    assert config["learned"]["weights"] != pytest.approx([1 / 3] * 3)
    assert ours == eulers or (config["solver"] == "learned") == (ours < eulers)


@pytest.mark.long
def test_compression_lowers_the_cost(command, tmp_path):
    path, options = tmp_path / "small.safetensors", ("--rank", 2, "--steps", 1, *BRIEFLY)
    command("compress", "rephase", "--speech", "speech", *options, "-o", path)
    plans = (
        hopline.load("rephase", model=model, solver="euler", steps=2).plan(16000)
        for model in (str(path), "rephase")
    )
    small, whole = (sum(node["multiply_adds"] for node in plan["nodes"]) for plan in plans)
    assert small < 0.65 * whole
    with pytest.raises(hopline.HoplineError, match="compressed already"):
        command("compress", path, "--speech", "speech")


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["train", "dereverb"], "needs --speech"),
        (["train", "widen", "--speech", "speech", "--noise", "noise"], "does not use --noise"),
        (["train", "vocoder"], "Did you mean 'vocode'"),
        (["train", "widen", "--from", "rephase"], "hopline train rephase"),
        (["train", "solver"], "--from"),
        (["train", "solver", "--from", "widen", "--flow-steps", 1], "with --steps alone"),
        (["train", "widen", "--calls", 3], "--calls is for `hopline train solver`"),
        (["train", "binaural", "--pairs", "speech"], "holds mono"),
        (["eval", "binaural", "--clean", "speech"], "--sofa"),
    ],
)
def test_a_wrong_command_is_told_its_fix(words, fix, command):
    with pytest.raises(hopline.HoplineError, match=fix):
        command(*words)


def test_the_top_band_trains_only_on_speech_that_has_one(command, tmp_path):
    (tmp_path / "wide").mkdir()
    encode(tmp_path / "wide/a.flac", read_mono(CLIP, 44100)[:132300], 44100)
    steps = ("--steps", 0, "--polish-steps", 0, "--flow-steps", 0, "--top-band-steps", 2)
    for speech, trained in ((tmp_path / "wide", {"top_band"}), ("speech", set())):
        path = tmp_path / f"{len(trained)}.safetensors"
        data = ("--speech", speech, "--noise", "noise")
        said = command("train", "denoise", "--from", "denoise", *data, *steps, *BRIEFLY, "-o", path)
        assert changed(shipped_models()["denoise"], path) == trained
        assert ("top band is not trained" in said.stderr) == (not trained)
