"""The command line, run as a user runs it."""

import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import hopline
from hopline.tools.commands.demo import CLIP

from support.commands import invoke
from support.graphs import graph_file, load, noise
from support.programs import HOPLINE, ROOT, decode, encode, ffmpeg, hopline_command, require
from support.streams import assert_close


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode("in.wav", noise(2, 20000), 16000)
    return tmp_path


def test_the_main_job(folder):
    ffmpeg("-i", CLIP, "-ar", 44100, "-ac", 2, "noisy.mp3")
    files = ("-i", "noisy.mp3", "-o", "clean.wav", "--report", "run.json")
    hopline_command("run", "denoise", *files, fresh=True)
    assert_close(
        decode("clean.wav", 2), hopline.load("denoise").process(decode("noisy.mp3", 2), 44100), 1e-3
    )
    regions = json.loads((folder / "run.json").read_text())["regions"]
    assert [region["backend"] for region in regions] == ["native"] * 2


def test_an_mp4_that_a_pipe_cannot_carry_is_refused_and_replaces_nothing(folder):
    piped = encode(folder / "memo.m4a", noise(2, 20 * 48000), 48000).read_bytes()
    before = (folder / "in.wav").read_bytes()
    command = [*HOPLINE, "run", "copy", "-i", "-", "-o", "in.wav", "--force"]
    done = subprocess.run(command, input=piped, capture_output=True)
    assert done.returncode == 2 and b"Give the file by its name" in done.stderr
    assert (folder / "in.wav").read_bytes() == before


def test_pipes_in_and_out(folder):
    piped = ffmpeg("-i", "in.wav", "-f", "wav", "-")
    done = hopline_command("run", "copy", "-i", "-", "-o", "-", input=piped, text=False)
    (folder / "out.wav").write_bytes(done.stdout)
    assert np.array_equal(decode("out.wav", 2), decode("in.wav", 2))


def test_several_inputs_and_outputs_by_name(folder):
    nodes = "a: {type: audio_in}\nb: {type: audio_in}\nm: {type: mix, from: [a, b]}\nsum: {type: audio_out}\ns: {type: stft}\nframes: {type: features_out}"
    encode("short.wav", noise(1, 7000, seed=1), 16000)
    ports = ("-i", "a=in.wav", "-i", "b=short.wav", "-o", "sum=sum.flac", "-o", "frames=frames.npy")
    hopline_command("run", graph_file(folder, nodes), *ports)
    wanted = load(folder, nodes).process(
        {"a": decode("in.wav", 2), "b": decode("short.wav")}, 16000
    )
    assert_close(decode("sum.flac", 2), wanted["sum"])
    assert_close(np.load("frames.npy"), wanted["frames"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("copy -i gone.wav -o old.wav --force", "gone.wav does not exist"),
        ("copy -i junk.mp3 -o old.wav --force", "junk.mp3"),
        ("copy -i in.wav -o old.wav", "Pass --force"),
        ("copy -i old.wav -o ./old.wav --force", "is an input too"),
        ("copy -i in.wav -o new.wv", "Did you mean '.wav'"),
        ("vad -i in.wav -o new.json", "Did you mean '.jsonl'"),
        ("encode -i in.wav -o new.bin", "Name a .hop"),
        ("captions -i in.wav -o old.wav --set model=no/such-model", "Pass --force"),
        ("copy -i in.wav -o nowhere/new.wav", "does not exist"),
        ("copy -i in.wav", "Add -o FILE"),
        ("denois -i in.wav -o new.wav", "Did you mean 'denoise'"),
        ("graph.yaml -i in.wav -o old.wav --force", "graph.yaml:4: there is no node type 'gian'"),
        ("denoise -i mono.wav -o old.wav --force --set latency=20ms", "= 32 ms"),
        ("denoise -i in.wav -o new.wav --set strength=2", "less than or equal to 1"),
        ("copy -i in.wav -o new.wav --backend gpu", "there is no backend 'gpu'"),
    ],
)
def test_bad_input_exits_with_2_and_harms_no_file(arguments, message, folder):
    shutil.copy("in.wav", "old.wav")
    encode("mono.wav", noise(2000), 16000)
    (folder / "junk.mp3").write_text("This is no sound.\n" * 99)
    graph_file(folder, "a: {type: gian}")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in hopline_command("run", *arguments.split(), status=2).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("copy -i in.wav -o new.wav --jobs 2", "--jobs is for folders"),
        ("copy -i in.wav -o new.wav --slack 0ms", "--slack is for live runs"),
        ("copy -i . -o clean --realtime", "--realtime is for single files"),
        ("copy -i . -o clean --reconnect", "--reconnect is for live runs"),
        ("copy -i in.wav -o speaker --realtime", "--realtime is for files"),
        ("speak -i - -o new.wav --duration 0", "--duration does not apply to text"),
    ],
)
def test_an_option_for_another_kind_of_run_is_refused(arguments, message, folder):
    with pytest.raises(hopline.HoplineError, match=message):
        invoke("run", *arguments.split())


def test_a_full_disk_exits_with_1_and_keeps_the_earlier_output(folder):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))

    (folder / "old.wav").write_text("earlier")
    done = hopline_command(
        "run", "copy", "-i", "in.wav", "-o", "old.wav", "--force", status=1, preexec_fn=limit
    )
    assert "cannot write old.wav" in done.stderr
    assert (folder / "old.wav").read_text() == "earlier" and len(list(folder.iterdir())) == 2


def test_a_terminated_run_leaves_nothing_behind(folder):
    with subprocess.Popen(
        [*HOPLINE, "run", "copy", "-i", "-", "-o", "new.wav"], stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(ffmpeg("-stream_loop", 9, "-i", "in.wav", "-f", "wav", "-"))
        process.stdin.flush()
        while not list(folder.glob(".new*")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode and [path.name for path in folder.iterdir()] == ["in.wav"]


CARELESS = """
import contextlib, signal, hopline

class Careless(hopline.HostNode):
    def open(self, inputs):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)

    def process(self, chunk):
        return chunk
"""


@pytest.mark.parametrize(
    "line", ["run -i in.wav -o new.wav", "eval --clean . --white-noise 9 --quick --html new.html"]
)
def test_a_sigterm_that_other_code_has_dropped_still_ends_the_command(line, folder):
    (folder / "careless.py").write_text(CARELESS)
    graph = graph_file(folder, "c: {type: 'careless.py:Careless'}")
    hopline_command(*line.split(), graph, status=130)
    assert not list(folder.glob("*new*"))


@pytest.mark.long
@pytest.mark.parametrize(("name", "ending"), [("-", signal.SIGTERM), ("/dev/stdin", signal.SIGINT)])
def test_a_signal_ends_a_run_whose_pipe_has_gone_silent(name, ending, folder):
    with subprocess.Popen(
        [*HOPLINE, "run", "copy", "-i", name, "-o", "new.wav"],
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(ffmpeg("-stream_loop", 29, "-i", "in.wav", "-f", "wav", "-"))
        process.stdin.flush()
        while not list(folder.glob(".new*")):
            time.sleep(0.01)
        time.sleep(1)  # so that it has read all that there is
        process.send_signal(ending)
        assert process.wait(20) == 130
    assert [path.name for path in folder.iterdir()] == ["in.wav"]


@pytest.mark.parametrize("group", [[], ["demo"]])
def test_the_help_cuts_off_no_command(group):
    listed = hopline_command(*group, "--help").stdout.partition("Commands:")[2]
    assert "webcam" in listed and "..." not in listed


def test_a_terminal_gets_a_progress_bar(folder):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*HOPLINE, "run", "copy", "-i", "in.wav", "-o", "new.wav"],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert "100%" in os.read(ours, 2**16).decode()


def test_plan_shows_every_node_and_the_sum():
    lines = hopline_command("plan", "denoise", "--rate", "16k").stdout.splitlines()
    shown = [" ".join(line.split()) for line in lines]
    assert shown[0] == "node type gives rate Hz hop delay state backend time"
    assert re.fullmatch(r"istft istft audio 1 16000 256 256 1.0 KiB native #1 \S+ [µm]s", shown[6])
    plan = json.loads(hopline_command("plan", "denoise", "--json").stdout)
    latency = plan["latency_ms"]
    assert (
        latency["algorithmic"] == 32 and latency["compute"] == plan["hop_ms"]["audio"]["mean"] > 0
    )
    assert latency["total"] == pytest.approx(32 + latency["compute"], abs=1e-3)


def test_check_takes_sound_and_pictures_apart_and_says_what_it_leaves_out(folder):
    sound = "a: {type: audio_in}\nb: {type: audio_in}\nm: {type: mix, from: [a, b]}\nheard: {type: audio_out}"
    graph = graph_file(folder, f"{sound}\npicture: {{type: video_in}}\nseen: {{type: video_out}}")
    done = invoke("check", graph, "--size", "16x16")
    assert done.stdout.count("ok      chunking") == 1
    assert "the part that reads a and b is not checked" in done.stderr


def test_check_can_be_given_what_a_refusal_asks_for(folder):
    head = "nn.Sequential(nn.Flatten(), nn.Linear(2 * 24, 3))"
    (folder / "head.py").write_text(f"from torch import nn\n\ndef make():\n    return {head}\n")
    with pytest.raises(hopline.HoplineError, match=r"sliding=True.*\n.*--shape 1,1,T.*--option"):
        invoke("check", "head.py:make")
    options = "--shape 1,2,T=24 --option sliding=True --option hop=8"
    assert "ok      offline" in invoke("check", "head.py:make", *options.split()).stdout


def test_check_ignores_no_option_that_a_node_has_no_use_for(folder):
    (folder / "careless.py").write_text(CARELESS)
    with pytest.raises(hopline.HoplineError, match="--option is for a module"):
        invoke("check", "careless.py:Careless", "--option", "hop=8")


def test_the_catalogues():
    assert "strength=1.0" in hopline_command("graphs").stdout
    assert "Solver steps" in hopline_command("nodes", "flow").stdout
    assert json.loads(hopline_command("nodes", "--json").stdout)["gain"]["properties"]["db"]["live"]


def test_doctor_tries_each_part_and_finds_clashing_packages(folder):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (info := folder / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    environment = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    said = " ".join(hopline_command("doctor", env=environment).stdout.split())
    assert (
        "native backend ok" in said and "onnx backend ok" in said and "onnx-cuda backend no" in said
    )
    assert "pip uninstall onnxruntime onnxruntime-gpu" in said


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_beside_a_models_package(source, tmp_path):
    require("git")
    project, site, work = (tmp_path / name for name in ("project", "site", "work"))
    shutil.copytree(
        ROOT,
        project,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "runs"),
    )
    pip, offline = (
        [sys.executable, "-m", "pip", "--quiet"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, project], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for arguments in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -qm test",
        ):
            subprocess.run(["git", *arguments.split()], cwd=project, check=True)
        requirement = f"git+{project.as_uri()}"
    subprocess.run(
        [*pip, "install", "--no-compile", *offline, "--target", site, requirement], check=True
    )
    (work / "models").mkdir(parents=True)
    (work / "models" / "__init__.py").write_text("raise SystemExit('the wrong models')")
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = subprocess.check_output(
        [sys.executable, "-c", "import hopline; print(hopline)"], env=environment, cwd=work
    )
    assert str(site) in where.decode()
    assert "× real time" in hopline_command("demo", cwd=work, env=environment).stdout
    assert {path.name for path in (work / "hopline-demo").iterdir()} == {
        "before.wav",
        "after.wav",
        "spectrogram.png",
    }
