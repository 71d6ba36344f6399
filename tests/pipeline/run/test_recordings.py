"""What is left of an output when its run is killed, or its disk fills."""

import resource
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

import hopline
from hopline.media.output_file import OutputFile

from support.graphs import noise
from support.programs import HOPLINE, decode, encode, ffmpeg, hopline_command
from support.server import wait_until


def seconds_in(path):
    command = ["ffmpeg", "-v", "quiet", "-i", path, "-vn", "-ar", "8000", "-f", "s8", "-"]
    return len(subprocess.run(command, capture_output=True, check=False).stdout) / 8000


def recording(folder, target, *arguments, film=(), **options):
    """A live run that has been sent six seconds, by a sender that then stays on the line."""
    sound = encode(folder / "sent.wav", noise(6 * 48000), 48000)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        command = [*HOPLINE, "run", "copy", "-i", url, "-o", target, "--timeout", "200", *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
        )
        line = listener.accept()[0]
    line.sendall(ffmpeg("-i", sound, *film, "-c:a", "aac", "-f", "mpegts", "-"))
    return process, line


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "m4a", "opus", "mka"])
def test_after_kill_9_a_recording_plays_up_to_its_last_second(suffix, tmp_path):
    process, line = recording(tmp_path, target := tmp_path / f"take.{suffix}")
    with process, line:
        try:
            wait_until(lambda: time.sleep(0.2) or seconds_in(target) > 5, 40)
        finally:
            process.kill()
    assert 5 < seconds_in(target) < 6.1


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_after_kill_9_so_does_a_film(suffix, tmp_path):
    def frames():
        command = ["ffmpeg", "-v", "quiet", "-i", target, "-an", "-f", "framecrc", "-"]
        return subprocess.run(command, capture_output=True, check=False).stdout.count(b"\n0,")

    film = ("-f", "lavfi", "-i", "testsrc=64x48:25:d=6", "-pix_fmt", "yuv420p", "-c:v", "libx264")
    process, line = recording(tmp_path, target := tmp_path / f"take.{suffix}", film=film)
    with process, line:
        try:
            wait_until(lambda: time.sleep(0.2) or (frames() > 125 and seconds_in(target) > 5), 40)
        finally:
            process.kill()
    assert 125 < frames() <= 150 and seconds_in(target) > 5


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_recording_replaces_an_earlier_one_only_once_it_is_finished(stop, tmp_path):
    (target := tmp_path / "take.m4a").write_text("earlier")
    process, line = recording(tmp_path, target, "--force")
    with process, line:
        try:
            wait_until(
                lambda: time.sleep(0.2) or seconds_in(tmp_path / "take.unfinished.m4a") > 5, 40
            )
        finally:
            process.send_signal(stop)
    if stop == signal.SIGKILL:
        assert target.read_text() == "earlier"
    else:
        assert seconds_in(target) > 5.5 and not (tmp_path / "take.unfinished.m4a").exists()


def test_a_full_disk_ends_a_recording_and_keeps_it(tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    process, line = recording(tmp_path, tmp_path / "take.wav", preexec_fn=limit)
    with process, line:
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
