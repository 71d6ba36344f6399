"""What is left of an output when its run is killed, or its disk fills."""

import functools
import resource
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

import hopline
from hopline.media.output_file import OutputFile

from support.graphs import graph_file, noise
from support.programs import HOPLINE, decode, encode, ffmpeg, hopline_command
from support.server import wait_until


def seconds_in(path):
    command = ["ffmpeg", "-v", "quiet", "-i", path, "-vn", "-ar", "8000", "-f", "s8", "-"]
    return len(subprocess.run(command, capture_output=True, check=False).stdout) / 8000


@contextmanager
def recording(folder, *arguments, graph="copy", film=(), **options):
    """A live run that has been sent six seconds, by a sender that then stays on the line."""
    sent = encode(folder / "sent.ts", noise(6 * 48000), 48000, *film, "-c:a", "aac")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        command = [*HOPLINE, "run", graph, "-i", url, "--timeout", "200", *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes, **options) as process:
            try:
                with listener.accept()[0] as line:
                    line.sendall(sent.read_bytes())
                    yield process
                    process.kill()  # before the line closes, which would end the run in order
            finally:
                process.kill()


def wait_for_recording(condition):
    """Each look starts FFmpeg, so it does not look often."""
    wait_until(lambda: condition() or time.sleep(0.5), 60)


def killed_while_recording(folder, suffixes, is_complete, film=()):
    """One run records a take in each of these formats, and is killed. Returns the takes."""
    takes = {suffix: folder / f"take.{suffix}" for suffix in suffixes}
    nodes = "\n".join(f"{suffix}: {{type: audio_out, from: input}}" for suffix in suffixes)
    outputs = [f"--output={suffix}={take}" for suffix, take in takes.items()]
    with recording(folder, *outputs, graph=graph_file(folder, nodes), film=film):
        for take in takes.values():
            wait_until(take.exists)
            wait_for_recording(functools.partial(is_complete, take))
    return takes.values()


@pytest.mark.long
def test_after_kill_9_a_recording_plays_up_to_its_last_second(tmp_path):
    suffixes = ["wav", "flac", "mp3", "m4a", "opus", "mka"]
    for take in killed_while_recording(tmp_path, suffixes, lambda take: seconds_in(take) > 5):
        assert 5 < seconds_in(take) < 6.1, take


@pytest.mark.long
def test_after_kill_9_so_does_a_film(tmp_path):
    def is_complete(take):
        command = ["ffmpeg", "-v", "quiet", "-i", take, "-an", "-f", "framecrc", "-"]
        frames = subprocess.run(command, capture_output=True, check=False).stdout.count(b"\n0,")
        return 125 < frames <= 150 and seconds_in(take) > 5

    film = ("-f", "lavfi", "-i", "testsrc=64x48:25:d=6", "-pix_fmt", "yuv420p", "-c:v", "libx264")
    for take in killed_while_recording(tmp_path, ["mp4", "mkv"], is_complete, film):
        assert is_complete(take), take


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_recording_replaces_an_earlier_one_only_once_it_is_finished(stop, tmp_path):
    (target := tmp_path / "take.m4a").write_text("earlier")
    unfinished = tmp_path / "take.unfinished.m4a"
    with recording(tmp_path, "-o", target, "--force") as process:
        wait_until(unfinished.exists)
        wait_for_recording(lambda: seconds_in(unfinished) > 5)
        process.send_signal(stop)
        process.communicate(timeout=60)
    if stop == signal.SIGKILL:
        assert target.read_text() == "earlier"
    else:
        assert seconds_in(target) > 5.5 and not unfinished.exists()


def test_a_full_disk_ends_a_recording_and_keeps_it(tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with recording(tmp_path, "-o", tmp_path / "take.wav", preexec_fn=limit) as process:
        assert "cannot write" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert 3 < seconds_in(tmp_path / "take.wav") < 3.2


def test_after_kill_9_on_files_the_earlier_output_is_intact(tmp_path):
    source, target = encode(tmp_path / "in.wav", noise(99999), 16000), tmp_path / "out.wav"
    target.write_text("earlier")
    command = [*HOPLINE, "run", "copy", "-i", "-", "-o", target, "--force"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(ffmpeg("-i", source, "-f", "wav", "-"))
        wait_until(lambda: any(path.stat().st_size > 9999 for path in tmp_path.glob(".*.part")))
        process.kill()
    assert target.read_text() == "earlier"
    hopline_command("run", "copy", "-i", source, "-o", target, "--force")
    assert np.array_equal(decode(target), decode(source))


def test_a_file_that_appears_during_a_run_is_kept_too(tmp_path):
    output = OutputFile(target := tmp_path / "out.txt", force=False)
    target.write_text("theirs")
    with pytest.raises(hopline.RunError, match=r"The output is out\.new\.txt"):
        output.write(b"ours")
    assert [target.read_text(), (tmp_path / "out.new.txt").read_text()] == ["theirs", "ours"]
