"""Cameras, windows and network streams, in real time, against senders and receivers on loopback."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

import hopline
from hopline.tools import LiveRun
from hopline.tools.bench.loopback import RATE, Loopback

from support.graphs import graph_file, load
from support.live import await_socket, hopline_run, read_until, started
from support.peers import free_port
from support.programs import decode, ffmpeg, hopline_command, require
from support.video import ffprobe, frames, make, stamps, tracks

pytestmark = pytest.mark.loopback
H264 = "-c:v libx264 -preset ultrafast -tune zerolatency -g 5 -pix_fmt yuv420p"
COUNTING = "color=s=64x48:r=25,format=yuv420p,geq=lum='20+2*mod(N,100)':cb=128:cr=128"
SLOW = "import time, hopline\nclass Slow(hopline.HostNode):\n    seconds: float\n    def process(self, chunk):\n        time.sleep(self.seconds)\n        return chunk\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    require("ffmpeg")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slow.py").write_text(SLOW)


@contextmanager
def ffmpeg_peer(arguments):
    """Yields once it can be reached, or has begun to send."""
    with started("ffmpeg", "-v", "error", *arguments.split()) as process:
        await_socket(process)
        yield process


def sender(arguments, sound=False):
    """An endless count of frames, each brighter than the last, at 25 a second."""
    tone = "-re -f lavfi -i sine=r=48000 -c:a aac" if sound else ""
    return ffmpeg_peer(f"-re -f lavfi -i {COUNTING} {tone} {H264} {arguments}")


def numbers(path):
    return np.rint((frames(path, "gray").mean((1, 2, 3)) * 219 / 255 - 4) / 2).astype(int)


@contextmanager
def camera():
    url = f"tcp://127.0.0.1:{free_port()}"
    with sender(f"-c:v mjpeg -q:v 2 -pix_fmt yuvj420p -f mpjpeg {url}?listen=1") as process:
        yield f"camera:{url}", process


def test_a_slow_graph_takes_the_cameras_newest_frame_and_counts_the_rest(tmp_path):
    graph = load(
        tmp_path,
        "input: {type: video_in}\nslow: {type: 'slow.py:Slow', seconds: 0.1}\noutput: {type: video_out}",
    )
    with camera() as (name, _), LiveRun(graph, name, "out.mkv", duration=3) as run:
        run.wait()
    video, seen, times = run.report()["video"], numbers("out.mkv"), stamps("out.mkv")
    assert video["frames"] == len(seen) and 20 <= len(seen) <= 32
    assert abs(video["frames"] + video["dropped_frames"] - np.sum(np.diff(seen) % 100) - 1) <= 30
    assert video["dropped_frames"] > len(seen)
    # No backlog builds up: the count keeps pace with the clock.
    assert abs(np.sum(np.diff(seen[5:]) % 100) / 25 - (times[-1] - times[5])) < 0.15


def test_a_camera_that_goes_away_keeps_the_recording():
    with (
        camera() as (name, source),
        hopline_run("video-denoise", "-i", name, "-o", "out.mp4", forked=True) as process,
    ):
        read_until(process, "Latency:")
        time.sleep(1)
        source.kill()
        assert "--reconnect" in process.communicate(timeout=20)[1] and process.returncode == 1
    assert len(frames("out.mp4")) > 15


def test_a_heavy_branch_feeds_its_latest_result_to_a_fast_one(tmp_path):
    graph_file(
        tmp_path,
        "input: {type: video_in}\nslow: {type: 'slow.py:Slow', seconds: 0.45}\noutput: {type: video_out}",
        "heavy.yaml",
    )
    nodes = "input: {type: video_in}\nheavy: {type: latest, path: heavy.yaml}\nheld: {type: video_out}\nfast: {type: video_out, from: input}\nage: {type: features_out, from: heavy.age}"
    targets = {"held": "held.mkv", "fast": "fast.mkv", "age": "age.npy"}
    with camera() as (name, _), LiveRun(load(tmp_path, nodes), name, targets, duration=3) as run:
        run.wait()
    fast, held, (age,) = numbers("fast.mkv"), numbers("held.mkv"), np.load("age.npy")
    assert len(fast) > 65 and age[0] == -1 and 0.4 < age[-40:].min() < age.max() < 1.3
    assert np.median(abs((fast - held)[-40:] % 100 - 25 * age[-40:])) <= 1


@pytest.fixture
def screen():
    require("Xvfb")
    command = "Xvfb -displayfd 1 -screen 0 400x300x24 -nolisten tcp"
    with started(*command.split(), stdout=subprocess.PIPE) as server:
        yield f":{server.stdout.readline().strip()}"


def screenshot(display):
    grab = f"-f x11grab -draw_mouse 0 -s 400x300 -i {display} -frames:v 1"
    raw = ffmpeg(*f"{grab} -f rawvideo -pix_fmt rgb24 -".split())
    return np.frombuffer(raw, np.uint8).reshape(300, 400, 3).astype(int)


def test_the_window_shows_the_picture_and_goes_with_the_run(screen, tmp_path):
    halves = make("a.mp4", "color=red:s=80x60:d=30,drawbox=x=40:w=40:h=60:color=blue:t=fill")
    nodes = "input: {type: video_in}\ntwice: {type: resize, scale: 2}\noutput: {type: video_out}"
    graph, environment = graph_file(tmp_path, nodes), os.environ | {"DISPLAY": screen}
    with hopline_run(graph, "-i", halves, "-o", "window", env=environment) as process:
        read_until(process, "Latency:")
        time.sleep(1)
        shot = screenshot(screen)
        process.send_signal(signal.SIGINT)
        assert "frames" in process.communicate(timeout=20)[1] and process.returncode == 0
    red, blue = (
        np.argwhere(abs(shot - colour).max(-1) < 12) for colour in ((255, 0, 0), (0, 0, 255))
    )
    assert min(len(red), len(blue)) > 0.8 * 80 * 120 and red[:, 1].max() < blue[:, 1].min()
    assert not (screenshot(screen)[..., 0] > 240).any()


@pytest.mark.parametrize("protocol", ["tcp", "udp", "rtmp"])
def test_a_sender_that_stops_and_starts_again_is_followed(protocol, tmp_path):
    url = f"{protocol}://127.0.0.1:{free_port()}"
    sending, source = {
        "tcp": (f"-f mpegts {url}?listen=1", url),
        "udp": (f"-f mpegts {url}?pkt_size=1316", f"{url}?localaddr=127.0.0.1"),
        "rtmp": (f"-f flv -listen 1 {url}/live/a", f"{url}/live/a"),
    }[protocol]
    both = graph_file(
        tmp_path,
        "sound: {type: audio_in}\nheard: {type: audio_out}\npicture: {type: video_in, colour: native}\nseen: {type: video_out}",
    )
    words = f"-i {source} -o out.mkv --reconnect --timeout 2.5 --report run.json".split()
    with hopline_run(both, *words) as process:
        with sender(sending, sound=True):
            read_until(process, "Latency:")
            time.sleep(1)
        read_until(process, "is gone")
        with sender(sending, sound=True):
            read_until(process, "is back")
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 0
    times, seen = stamps("out.mkv"), numbers("out.mkv")
    (restart,) = np.flatnonzero(np.diff(times) > 0.5) + 1
    assert restart > 20 and len(seen) - restart > 20 and seen[restart] < seen[restart - 1]
    sound = decode("out.mkv")[0]
    resumed = (
        np.flatnonzero(sound == 0)[
            np.flatnonzero(np.convolve(sound == 0, np.ones(50), "same")[sound == 0] > 45)
        ].max()
    ) / 48000
    assert abs(resumed + float(tracks("out.mkv", "audio")[0]["start_time"]) - times[restart]) < 0.4
    assert json.loads((tmp_path / "run.json").read_text())["reconnections"] == 1


def test_without_reconnect_a_silent_sender_ends_the_run_and_keeps_the_recording():
    url = f"udp://127.0.0.1:{free_port(socket.SOCK_DGRAM)}"
    words = f"copy -i {url}?localaddr=127.0.0.1 -o out.mp4 --timeout 3".split()
    with sender(f"-f mpegts {url}") as source, hopline_run(*words, forked=True) as process:
        read_until(process, "Latency:")
        source.kill()
        assert (
            "nothing came for 3 s" in process.communicate(timeout=20)[1] and process.returncode == 1
        )
    assert len(frames("out.mp4")) > 10


@pytest.mark.parametrize("protocol", ["tcp", "udp", "rtmp", "rtsp"])
def test_a_file_goes_out_to_the_network_at_its_own_pace(protocol):
    url = f"{protocol}://127.0.0.1:{free_port()}" + "/live/a" * protocol.startswith("rt")
    listening = {
        "tcp": f"-i {url}?listen=1",
        "udp": f"-i {url}?timeout=2000000&localaddr=127.0.0.1",
        "rtmp": f"-listen 1 -i {url}",
        "rtsp": f"-rtsp_flags listen -i {url}",
    }[protocol]
    make("a.mp4", COUNTING, "sine=r=48000", options="-t 2")
    with ffmpeg_peer(f"{listening} -c copy got.mkv") as receiver:
        with LiveRun(hopline.load("copy"), "a.mp4", url, codec="h264") as run:
            assert not run.wait(1.2) and run.wait(5)
        receiver.wait(30)
    assert len(numbers("got.mkv")) >= 48 and (np.diff(numbers("got.mkv")) >= 0).all()
    assert abs(decode("got.mkv").shape[1] - 96000) < 9600


def test_a_receiver_that_comes_late_gets_the_stream_with_reconnect():
    url = f"tcp://127.0.0.1:{free_port()}"
    with LiveRun(
        hopline.load("copy"), make("a.y4m", COUNTING, options="-t 4"), url, reconnect=True
    ) as run:
        run.wait(1)
        with started(
            "ffmpeg", "-v", "error", "-i", f"{url}?listen=1", "-c", "copy", "got.mkv"
        ) as receiver:
            run.wait()
            run.close()
            receiver.wait(20)
    seen = numbers("got.mkv")
    assert 24 < seen[0] < 70 and seen[-1] >= 97


def test_slow_pictures_never_stall_the_sound(tmp_path):
    require("pulseaudio")
    nodes = "sound: {type: audio_in}\nheard: {type: audio_out}\nkept: {type: audio_out}\npicture: {type: video_in}\nslow: {type: 'slow.py:Slow', seconds: 0.4}\nseen: {type: video_out}"
    outputs = "-o heard=speaker:pulse -o kept=out.mkv -o seen=out.mkv --report run.json"
    roomy = f"--rate {RATE} --block 40ms --slack 200ms --duration 3"
    with closing(Loopback()) as loop, camera() as (name, _):
        words = f"-i mic:pulse -i {name} {outputs} {roomy}".split()
        hopline_command("run", graph_file(tmp_path, nodes), *words, env=loop.environment)
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["dropouts"] == 0 and report["video"]["dropped_frames"] > 40
    assert decode("out.mkv").shape[1] == 3 * RATE and 2.5 < stamps("out.mkv")[-1] < 3


@pytest.mark.parametrize(("fps", "seconds_apart"), [(60, 1), (240, 0.5)])
def test_a_fast_film_whose_tracks_lie_far_apart_plays_without_dropouts(
    fps, seconds_apart, tmp_path
):
    require("pulseaudio")
    options = f"-t 4 -pix_fmt yuv420p -chunk_duration {round(seconds_apart * 1e6)}"
    make("a.mov", f"testsrc=s=64x48:r={fps}", "sine=r=48000", options=options)
    nodes = "sound: {type: audio_in}\nheard: {type: audio_out}\npicture: {type: video_in}\nseen: {type: video_out}"
    outputs = "-o heard=speaker:pulse -o seen=out.mkv --report run.json"
    with closing(Loopback()) as loop:
        words = f"-i a.mov {outputs} --rate {RATE} --block 20ms --slack 100ms".split()
        hopline_command("run", graph_file(tmp_path, nodes), *words, env=loop.environment)
    assert json.loads((tmp_path / "run.json").read_text())["dropouts"] == 0
    assert len(frames("out.mkv")) == 4 * fps


def test_pictures_keep_their_pace_after_a_film_s_sound_has_ended(tmp_path):
    require("pulseaudio")
    make("a.mkv", "testsrc=s=64x48:r=25:d=5", "sine=r=48000:d=1", options="-c:v ffv1 -c:a flac")
    nodes = "sound: {type: audio_in}\nlate: {type: resample, rate: 16000}\nheard: {type: audio_out}\npicture: {type: video_in}\nmark: {type: 'slow.py:Slow', seconds: 0}\nseen: {type: video_out}"
    outputs = "-o heard=speaker:pulse -o seen=out.mkv --trace trace.json"
    with closing(Loopback()) as loop:
        words = f"-i a.mkv {outputs} --rate {RATE} --block 20ms --slack 100ms".split()
        hopline_command("run", graph_file(tmp_path, nodes), *words, env=loop.environment)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts = [event["ts"] / 1e6 for event in events if event["name"] == "mark"]
    assert len(starts) >= 125 and np.diff(starts).max() < 1


def test_a_played_file_shows_its_flash_with_its_click(screen, tmp_path):
    require("pulseaudio")
    flash = "color=black:s=160x120:r=25:d=4,negate=enable='between(t,2.99,3.2)'"
    make(
        "a.mkv",
        flash,
        "aevalsrc='0.8*between(t,3,3.01)':s=48000:d=4",
        options="-c:v ffv1 -c:a flac",
    )
    both = graph_file(
        tmp_path,
        "sound: {type: audio_in}\nheard: {type: audio_out}\npicture: {type: video_in}\nseen: {type: video_out}",
    )
    with closing(Loopback()) as loop:
        environment = loop.environment | {"DISPLAY": screen}
        filming = f"-copyts -f x11grab -draw_mouse 0 -framerate 50 -s 64x64 -i {screen}+40,40 -f pulse -fragment_size 960 -channels 1 -i {environment['PULSE_SINK']}.monitor -c:v ffv1 -c:a pcm_s16le -fps_mode passthrough seen.mkv"
        words = f"-i a.mkv -o speaker:pulse -o window --rate {RATE} --block 20ms --slack 300ms"
        with hopline_run(both, *words.split(), forked=True, env=environment) as process:
            read_until(process, "Latency:")
            with started("ffmpeg", "-v", "error", *filming.split(), env=environment) as witness:
                assert process.wait(20) == 0
                witness.terminate()
                witness.wait(20)
    flashed = stamps("seen.mkv")[(frames("seen.mkv", "gray").mean((1, 2, 3)) > 128).argmax()]
    packets = ffprobe("seen.mkv", "-select_streams", "a", "-show_entries", "packet=pts_time,size")[
        "packets"
    ]
    clicked = packets[
        np.searchsorted(
            np.cumsum([int(p["size"]) // 2 for p in packets]),
            (abs(decode("seen.mkv")[0]) > 0.3).argmax(),
        )
    ]
    assert abs(flashed - float(clicked["pts_time"])) < 0.1


def test_a_cameras_frames_wait_for_the_microphones_sound(screen, tmp_path):
    require("pulseaudio")
    nodes = "sound: {type: audio_in}\nheard: {type: audio_out}\npicture: {type: video_in}\nseen: {type: video_out}"
    with closing(Loopback()) as loop, camera() as (name, _):
        hopline_command(
            *("run", graph_file(tmp_path, nodes), "-i", "mic:pulse", "-i", name),
            *("-o", "speaker:pulse", "-o", "window", "--report", "run.json", "--duration", 2.5),
            *("--rate", RATE, "--block", "20ms", "--slack", "300ms"),
            env=loop.environment | {"DISPLAY": screen},
        )
    report = json.loads((tmp_path / "run.json").read_text())
    video, heard_after = report["video"], report["latency_ms"]["end_to_end"]
    assert video["in_planes"] and video["camera"]["format"] == "MJPG"
    assert heard_after > 300 and abs(video["measured_latency_ms"]["p50"] - heard_after) < 100
