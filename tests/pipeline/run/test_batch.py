"""`hopline run` on a folder."""

import errno
import json
import logging
import os
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import loky
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import hopline
from hopline.run.folders import work
from hopline.run.recipe import Recipe
from hopline.tools.cli import app

from support import version1
from support.batches import files_in, held_graph, held_processes, is_running, write_inputs
from support.graphs import graph_file, noise
from support.programs import HOPLINE, decode, encode, ffmpeg, hopline_command
from support.server import wait_until
from support.streams import assert_close
from support.video import frames, make


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path / "in", 3)
    return tmp_path


def batch(graph, *arguments, source="in", target="out", status=0):
    """Does the command's jobs in this process, since starting workers takes longer than they do.

    Returns what the command said, with the error that ended it.
    """

    def in_turn(order, jobs, processes):
        return (work.do(order, job) for job in jobs)

    words = ["run", graph, "-i", source, "-o", target, *arguments]
    log = logging.getLogger("hopline")
    level = log.level
    with (
        mock.patch("hopline.run.folders.run.run_here", in_turn),
        mock.patch("hopline.tools.console.show_notices"),
    ):
        done = CliRunner().invoke(app, list(map(str, words)))
    log.setLevel(level)  # a job takes the process for a worker of its own, and makes it quiet
    ending = {0: type(None), 1: hopline.RunError, 2: hopline.HoplineError}[status]
    assert type(done.exception) is ending, done.exception
    return f"{done.stderr}{done.exception or ''}"


@pytest.mark.long
def test_workers_give_what_the_model_gives(folder):
    hopline_command("run", "denoise", "-i", "in", "-o", "out")
    wanted = hopline.load("denoise").process(decode("in/1.wav"), 16000)
    assert_close(decode("out/1.wav"), wanted, 0.02)


def test_a_tree_is_mirrored_and_a_bad_file_is_listed_at_the_end(folder):
    (folder / "in/deep er").mkdir()
    encode("in/deep er/100% 音.FLAC", noise(2, 9000), 16000, "-f", "flac")
    encode("in/deep er/b.au", noise(9000), 16000)
    (folder / "in/0 broken.wav").write_bytes(b"RIFF and no more")
    (folder / "in/notes.txt").touch()
    (folder / "tenth.py").write_text(
        "import hopline\nclass Tenth(hopline.HostNode):\n    def process(self, x): return x / 10\n"
    )
    graph = graph_file(folder, "level: {type: 'tenth.py:Tenth'}")
    command = ("run", graph, "-i", "in", "-o", "out", "--report", "run.json")
    said = hopline_command(*command, status=1).stderr
    assert "notes.txt" in said and "6/6" in said
    assert said.splitlines()[-1].startswith("  0 broken.wav: cannot decode")
    assert files_in("out") == ["0.wav", "1.wav", "2.wav", "deep er/100% 音.flac", "deep er/b.wav"]
    assert_close(decode("out/1.wav"), decode("in/1.wav") / 10, 0.01)
    report = json.loads((folder / "run.json").read_text())
    assert [report[key] for key in ("written", "skipped", "failed")] == [5, 0, 1]


def test_work_is_done_again_only_if_its_input_settings_weights_or_code_changed(folder):
    code = "import torch\nNet = lambda: torch.nn.Conv1d(1, 1, 1, bias=False)\n"
    (folder / "net.py").write_text(code)
    torch.save({"weight": torch.ones(1, 1, 1)}, "net.pt")
    graph = graph_file(
        folder, "net: {type: torch, module: net.py:Net, weights: net.pt}\nlevel: {type: gain}"
    )
    digests = []
    for change in (
        lambda: None,
        lambda: torch.save({"weight": torch.zeros(1, 1, 1)}, "net.pt"),
        lambda: (folder / "net.py").write_text(code + "# edited"),
    ):
        change()
        digests.append(Recipe(str(graph), {}).digest())
    for content in ("one", "two"):
        (folder / "table.txt").write_text(content)
        digests.append(Recipe(str(graph), {"net.args": {"tables": ["table.txt"]}}).digest())
    assert len(set(digests)) == 5

    graph = graph_file(folder, "level: {type: gain}")
    assert "Wrote 3" in batch(graph)
    os.utime("in/0.wav")
    assert "Skipped 3" in batch(graph)
    encode("in/1.wav", noise(8000, seed=9), 16000)
    (folder / "out/2.wav").unlink()
    assert "Wrote 2" in batch(graph) and np.array_equal(decode("out/1.wav"), decode("in/1.wav"))
    assert "Wrote 3" in batch(graph, "--set", "level.db=-20")
    assert_close(decode("out/0.wav"), decode("in/0.wav") / 10, 0.01)


def test_a_file_that_no_batch_wrote_is_kept_without_force(folder):
    batch("copy")
    (folder / "out/1.wav").write_text("an afternoon of editing")
    assert "1.wav already exists" in batch("copy", status=1)
    assert (folder / "out/1.wav").read_text() == "an afternoon of editing"
    for receipt in (folder / "out/.hopline").iterdir():
        receipt.write_text("[")
    assert "3 file(s) failed" in batch("copy", status=1)
    assert "Wrote 3" in batch("copy", "--force")
    (folder / "out/1.wav").write_text("an afternoon of editing")  # back from a backup
    assert "1.wav already exists" in batch("copy", status=1)


def test_only_the_result_of_the_same_source_is_replaced(folder):
    batch("copy")
    monday = (folder / "out/1.wav").read_bytes()
    (folder / "in").rename("monday")
    (folder / "in").mkdir()  # as the next memory card, under the same path
    (folder / "tuesday").mkdir()
    for source in ("in", "tuesday"):
        encode(f"{source}/1.wav", noise(999), 16000)
        said = batch("copy", source=source, status=1)
        assert "made from another file" in said and (folder / "out/1.wav").read_bytes() == monday
    assert "Wrote 3" in batch("copy", "--duration", 1, source="monday")


def test_a_new_recording_under_an_old_name_leaves_the_earlier_result(folder):
    batch("copy")
    (output := folder / "out/1.wav").chmod(0o600)
    earlier = output.read_bytes()
    encode("in/1.wav", noise(999), 16000)
    said = batch("copy")
    (kept,) = folder.glob("out/.hopline/earlier/*/*")
    assert kept.read_bytes() == earlier and str(kept) in said
    assert decode(output).shape == (1, 999) and output.stat().st_mode & 0o777 == 0o600


def test_a_receipt_of_version_1_vouches_only_for_the_same_content(tmp_path, monkeypatch):
    shutil.copytree(version1.FOLDER / "folder", tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    earlier = Path("clean/a.wav").read_bytes()
    encode("takes/a.wav", noise(999), 16000)
    assert "made from another file" in hopline_command(*version1.FOLDER_RUN, status=1).stderr
    assert Path("clean/a.wav").read_bytes() == earlier


def test_every_readable_file_is_done_once_and_the_rest_are_counted(folder):
    for name in ("card", "in/...and more", "in/real"):
        (folder / name).mkdir()
    for name, form in (
        ("in/ring.m4r", "ipod"),
        ("in/0.proxy", "flac"),
        ("in/no suffix", "wav"),
        ("in/...and more/.a.wav", "wav"),
        ("in/real/b.wav", "wav"),
        ("card/c.wav", "wav"),
    ):
        encode(name, noise(4000), 16000, "-f", form)
    links = {"in/card": "../card", "card/back": "../in", "in/up": "..", "in/alias": "real"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    ffmpeg("-f", "lavfi", "-i", "color=s=16x16", "-frames:v", 1, "in/cover.jpg")
    (folder / "in/notes.txt").write_text("what was said\n" * 200)
    (folder / "in/._0.wav").write_bytes(bytes(4096))
    whole = Path(encode("in/cut.flac", noise(80000), 16000))
    whole.write_bytes(whole.read_bytes()[:50000])
    for done in ("written", "skipped"):
        said = batch("copy", "--report", f"{done}.json")
        report = json.loads((folder / f"{done}.json").read_text())
        assert [report[key] for key in (done, "damaged", "left_out")] == [10, 1, 6]
        assert "1 damaged" in said.splitlines()[-1] and "Left out 6" in said.splitlines()[-1]
    left_out = "._0.wav alias card/back cover.jpg notes.txt up"
    assert [*report["left_out_files"]] == left_out.split()
    assert set(files_in("out")) == {
        *("0.wav", "1.wav", "2.wav", "0.proxy.wav", "ring.wav", "no suffix.wav", "cut.flac"),
        *("...and more/.a.wav", "real/b.wav", "card/c.wav"),
    }


def test_a_lossless_film_in_a_format_that_cannot_be_written_stays_lossless(folder):
    shutil.rmtree("in")
    Path("in").mkdir()
    pictures = ("-f", "lavfi", "-i", "testsrc2=s=32x32:d=0.2", "-shortest")
    encode("in/master.avi", noise(3200), 16000, *pictures, "-c:v", "huffyuv", "-c:a", "pcm_s16le")
    encode("in/small.avi", noise(3200), 16000, *pictures, "-c:v", "mpeg4", "-c:a", "mp3")
    batch("copy")
    assert files_in("out") == ["master.mkv", "small.mp4"]
    assert np.array_equal(decode("out/master.mkv"), decode("in/master.avi"))
    assert np.array_equal(frames("out/master.mkv"), frames("in/master.avi"))


def test_lossless_pictures_in_avi_stay_lossless_through_a_video_graph(folder):
    shutil.rmtree("in")
    Path("in").mkdir()
    codecs = {"huffyuv": "huffyuv", "raw": "rawvideo -pix_fmt bgr24", "x264": "libx264 -qp 0"}
    for name, codec in codecs.items():
        make(f"in/{name}.avi", "testsrc2=s=32x32:d=0.2", options=f"-c:v {codec}")
    nodes = "input: {type: video_in, colour: native}, output: {type: video_out}"
    Path("pictures.yaml").write_text(f"version: 1\nnodes: {{{nodes}}}")
    batch("pictures.yaml")
    for name in codecs:
        assert np.array_equal(frames(f"out/{name}.mkv"), frames(f"in/{name}.avi"))


def test_a_film_named_ogg_keeps_its_pictures(folder):
    shutil.rmtree("in")
    Path("in").mkdir()
    make("in/film.ogg", "testsrc2=s=32x32:d=0.2", "sine=d=0.2", options="-c:v libtheora")
    make("in/song.ogg", "sine=d=0.2")
    assert "damaged" not in batch("copy")
    assert files_in("out") == ["film.mp4", "song.ogg"]
    assert frames("out/film.mp4").shape == frames("in/film.ogg").shape


def test_a_file_that_may_not_be_read_fails_alone(folder, monkeypatch):
    def open_unless_locked(path, *arguments, **options):
        if path.name == "locked.ogg":  # root, which often runs the tests, may read any real file
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return really_open(path, *arguments, **options)

    encode("in/locked.ogg", noise(999), 16000)
    really_open = Path.open
    monkeypatch.setattr(Path, "open", open_unless_locked)
    said = batch("copy", status=1)
    assert "Wrote 3" in said and "locked.ogg: Permission denied" in said
    assert "cannot read in/locked.ogg: Permission denied" in batch(
        "copy", source="in/locked.ogg", target="one.wav", status=2
    )


def test_no_result_or_report_replaces_an_input(folder):
    before = (folder / "in/1.wav").read_bytes()
    assert "is an input too" in batch("copy", "--report", "in/1.wav", "--force", status=2)
    (folder / "out").mkdir()
    (folder / "out/0.wav").symlink_to("../in/1.wav")
    assert "is an input too" in batch("copy", "--force", status=2)
    assert (folder / "in/1.wav").read_bytes() == before


def test_colliding_names_are_refused_before_any_work(folder):
    encode("in/1.flac", noise(999), 16000)
    assert "1.flac and 1.wav would both be written" in batch("copy", "--format", "mp3", status=2)
    for target, says in (("in", "holds the inputs"), ("one.wav", "must name one too")):
        assert says in batch("copy", target=target, status=2)
    assert not (folder / "out").exists()


def test_events_go_beside_the_sound_and_an_inner_output_folder_is_not_read(folder):
    nodes = "out: {type: audio_out}\nwords: {type: graph, path: vad}\ntext: {type: events_out}"
    for _ in range(2):
        batch(graph_file(folder, nodes), "--format", "srt", target="in/out")
        assert files_in("in/out") == [
            f"{n}.{suffix}" for n in range(3) for suffix in ("srt", "wav")
        ]


@pytest.mark.long
def test_every_core_works_and_a_killed_worker_loses_nothing(folder):
    command = [*HOPLINE, "run", held_graph(folder), "-i", "in", "-o", "out"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(held_processes(folder)) == min(loky.cpu_count(), 3))
        os.kill(held_processes(folder)[0], signal.SIGKILL)
        assert files_in("out") == []
        (folder / "hold").unlink()
    assert process.returncode == 0 and not list(folder.rglob("*.part"))
    assert all(np.array_equal(decode(f"out/{n}.wav"), decode(f"in/{n}.wav")) for n in range(3))


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_batch_leaves_no_worker_and_goes_on_later(folder, stop):
    graph = held_graph(folder)
    with subprocess.Popen(
        [*HOPLINE, "run", graph, "-i", "in", "-o", "out", "--jobs", "1"]
    ) as process:
        (worker,) = wait_until(lambda: held_processes(folder))
        process.send_signal(stop)
    wait_until(lambda: not is_running(worker))
    assert process.returncode and files_in("out") == []
    (folder / "hold").unlink()
    assert "Wrote 3" in batch(graph) and not list(folder.rglob("*.part"))
