"""Training and scoring, for a few steps on a few seconds."""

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
from support.programs import encode, hopline_command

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
    stages = ["--polish-steps", 1, "--flow-steps", 1] * (task != "upscale")
    for steps in (0, 2):
        command(
            "train",
            task,
            *data,
            "--steps",
            steps,
            *(stages if steps else [0 if x == 1 else x for x in stages]),
            *BRIEFLY,
            "-o",
            tmp_path / f"{steps}.safetensors",
        )
    assert changed(tmp_path / "0.safetensors", tmp_path / "2.safetensors")


def test_you_can_train_your_own_words(command, tmp_path):
    command(
        "train",
        "keywords",
        *data_for("keywords"),
        "--steps",
        120,
        "--batch",
        16,
        "--device",
        "cpu",
        "-o",
        path := tmp_path / "mine.safetensors",
    )
    x = np.concatenate([np.pad(tone(hertz, 16000, 0.4, 0.1), 16000) for hertz in (2020, 310)])
    events = hopline.load("keywords", model=str(path), threshold=0.6).process(
        x + noise(len(x), level=1e-3), 16000
    )
    assert list(dict.fromkeys(event.text for event in events)) == ["high", "low"]


def test_a_stopped_run_resumes_to_the_same_weights(command, tmp_path):
    def train(name, flow_steps, *more):
        steps = ("--steps", 2, "--polish-steps", 1, "--flow-steps", flow_steps, "--batch", 1)
        command(
            "train",
            "denoise",
            *data_for("denoise"),
            *steps,
            "--device",
            "cpu",
            "-o",
            tmp_path / name,
            "--force",
            *more,
        )
        return (tmp_path / name).read_bytes()

    stopped = train("a.safetensors", 0)
    assert stopped != train("a.safetensors", 2) == train("b.safetensors", 2)
    with pytest.raises(hopline.HoplineError, match="was started with"):
        train("a.safetensors", 2, "--seed", 1)
    done = command(
        "eval",
        "denoise",
        "--quick",
        "--clean",
        "speech",
        "--set",
        f"model={tmp_path / 'a.safetensors'}",
        "--json",
    )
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


def test_the_same_command_runs_under_torchrun(command, material, tmp_path):
    arguments = [
        "train",
        "rephase",
        "--from",
        "rephase",
        "--speech",
        "speech",
        "--steps",
        2,
        "--polish-steps",
        0,
        *BRIEFLY,
    ]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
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
    assert LearnedTableau(4)().rows[3] == pytest.approx((0.25,) * 3) and LearnedTableau(
        4
    )().weights == pytest.approx((0.25,) * 4)
    for _ in range(20):
        times = [sum(row) for row in LearnedTableau(6)(torch.randn(3, 2)).rows]
        assert times == sorted(times) and times[-1] <= 0.85 + 1e-6


def test_a_solver_is_learned_for_a_frozen_model(command, tmp_path, monkeypatch):
    monkeypatch.setattr("hopline.tools.train.tableau._TRIALS", 1)
    path = tmp_path / "solved.safetensors"
    said = command(
        "train",
        "solver",
        "--from",
        "widen",
        "--speech",
        "speech",
        "--calls",
        3,
        "--steps",
        3,
        *BRIEFLY,
        "-o",
        path,
    ).stderr
    ours, eulers = map(float, re.search(r"Loss ([\d.]+), and Euler's ([\d.]+\d)", said).groups())
    config = read_header(path)[1]
    assert not changed(shipped_models()["widen"], path) and config["learned"][
        "weights"
    ] != pytest.approx([1 / 3] * 3)
    assert ours == eulers or (config["solver"] == "learned") == (ours < eulers)


def test_compression_lowers_the_cost(command, tmp_path):
    command(
        "compress",
        "rephase",
        "--speech",
        "speech",
        "--rank",
        2,
        "--steps",
        1,
        *BRIEFLY,
        "-o",
        path := tmp_path / "small.safetensors",
    )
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


def test_eval_writes_one_page_that_needs_nothing_else(material, tmp_path):
    done = hopline_command(
        "eval",
        "widen",
        "--quick",
        "--clean",
        "speech",
        "--html",
        page := tmp_path / "page.html",
        "--json",
        cwd=material,
    )
    html, means = page.read_text("utf-8"), json.loads(done.stdout)
    assert (
        f"{means['spectral folding']['upper_lsd']:.3f}" in html
        and "&lt;a&gt;.flac" in html
        and "<a>" not in html
    )
    sources = re.findall(r'(?:src|href)="([^;"]*)', html)
    assert sorted(sources) == ["data:audio/wav"] * 4 + ["data:image/jpeg"] * 4


OWN_MODULES = """
import torch
from torch import nn


class Filter(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ConstantPad1d((8, 0), 0.0), nn.Conv1d(1, 1, 9))


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Linear(769, 769)

    def forward(self, spectrum):
        return spectrum * self.gains(spectrum.abs()).sigmoid()


class PartlyFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(1, 4, 1, bias=False), nn.Conv1d(4, 1, 1, bias=False))
        nn.init.ones_(self[0].weight).requires_grad_(False)
        nn.init.ones_(self[1].weight)


class Shortens(nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 9)
"""


@pytest.mark.parametrize(
    ("name", "options"), [("Filter", []), ("Mask", ["--layout", "BTF", "--rate", 48000])]
)
def test_your_own_module_learns_and_runs_in_the_graph_written_for_it(
    name, options, command, tmp_path
):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    (tmp_path / "out").mkdir()
    speech, errors = read_mono(CLIP, 22050)[:44100], []
    for steps in (1, 25):
        path = tmp_path / f"out/{steps}.safetensors"
        own = ("--module", f"{tmp_path}/net.py:{name}", *options, "--steps", steps)
        command("train", "denoise", *own, *data_for("denoise"), *BRIEFLY, "-o", path)
        cleaned = hopline.load(path.with_suffix(".yaml")).process(speech, 22050)
        errors.append(np.linalg.norm(cleaned - speech))
    assert errors[1] < errors[0]
    assert not list((tmp_path / "out").glob("*.decoded"))


def test_weights_that_you_froze_stay_as_they_are(command, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    own = ("--module", f"{tmp_path}/net.py:PartlyFrozen", "--steps", 2, *BRIEFLY)
    command("train", "widen", "--speech", "speech", *own, "-o", path := tmp_path / "a.safetensors")
    weights = load_file(path)
    assert (weights["0.weight"] == 1).all() and (weights["1.weight"] != 1).all()


def test_a_module_that_does_not_fit_is_told_why(command, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODULES)
    for name, message in (("Shortens", "turns .* into"), ("Mask", "set --layout")):
        own = ("--module", f"{tmp_path}/net.py:{name}", "-o", tmp_path / "out.safetensors")
        with pytest.raises(hopline.HoplineError, match=message):
            command("train", "widen", "--speech", "speech", *own)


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
