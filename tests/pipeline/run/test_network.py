"""URLs: secrets, TLS, time limits and transports, against small servers on loopback."""

import os
import signal
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

import hopline
from hopline.tools import LiveRun

from support.graphs import graph_file, noise
from support.peers import mute_server, rtsp_camera, serving
from support.programs import (
    HOPLINE,
    decode,
    encode,
    ffmpeg,
    forked_python,
    hopline_command,
    require,
)
from support.server import wait_until
from support.video import make


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode("in.wav", noise(2 * 48000), 48000)


def ends(side, url):
    return (url, "out.wav") if side == "input" else ("in.wav", url)


@pytest.mark.parametrize(
    "line",
    [
        "copy -i in.wav -o rtmp://{}/live/SECRET",
        "copy -i in.wav -o rtmp://{}/live/SECRET.npy",
        "copy -i rtsp://admin:p@SECRET@{}/cam?token=SECRET -o out.wav",
        "copy -i camera:rtsp://admin:SECRET@{}/SECRET -o out.mkv",
        "copy -i http://admin:SECRET@{}/a.mp3 -o out.wav",
        "copy -i in.wav -o unknown=rtmp://{}/SECRET",
        "copy -i in.wav -o rtmp:/{}/SECRET",
        "copy -i in.wav rtmp://{}/SECRET",
        "vad -i in.wav -o tcp://{}/SECRET.jsonl",
        "noisy.yaml -i rtmp://{}/live/SECRET?SECRET -o out.wav",
    ],
)
def test_no_message_traceback_or_ffmpeg_log_shows_a_urls_secrets(line, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import av, hopline\nav.logging.set_libav_level(av.logging.TRACE)\n"
        "av.logging.restore_default_callback()\nclass Noisy(hopline.HostNode): pass\n"
    )
    graph_file(tmp_path, "n: {type: 'noisy.py:Noisy'}", "noisy.yaml")
    with serving(lambda connection: None) as port:
        done = subprocess.run(
            [*forked_python(), "-m", "hopline.tools", "run", *line.format(f"127.0.0.1:{port}").split()],
            capture_output=True, text=True, env=os.environ | {"HOPLINE_DEBUG": "1"}, timeout=60,
        )  # fmt: skip
    assert done.returncode and f"127.0.0.1:{port}" in done.stderr
    assert "SECRET" not in done.stdout + done.stderr and " @ 0x" not in done.stderr


@pytest.mark.parametrize("side", ["input", "output"])
def test_from_python_no_error_in_the_chain_holds_a_secret(side):
    with serving(lambda connection: None) as port, pytest.raises(hopline.HoplineError) as caught:
        LiveRun(hopline.load("copy"), *ends(side, f"rtmp://127.0.0.1:{port}/live/SECRET"))
    error = caught.value
    assert "SECRET" not in str(error) and not error.__cause__
    assert error.__suppress_context__ or not error.__context__


@pytest.fixture
def tls_server():
    """Its certificate, own.pem, is for localhost. Yields its port, and what it has been told."""
    require("openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command += " -out own.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run(command.split(), check=True, capture_output=True)
    tls, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain("own.pem", "key.pem")

    def listen(connection):
        with tls.wrap_socket(connection, server_side=True) as secure:
            heard.append(secure.recv(8))

    with serving(listen) as port:
        yield port, heard


TRUST = [
    ("localhost", None, False),
    ("127.0.0.1", "own.pem", False),
    ("localhost", "own.pem", True),
]


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("scheme", ["rtmps", "rtsps"])
def test_nothing_is_said_to_a_server_whose_certificate_fails(scheme, side, tls_server):
    port, heard = tls_server
    for host, ca_file, is_trusted in TRUST:
        url = f"{scheme}://{host}:{port}/live/key"
        with pytest.raises(hopline.HoplineError) as caught:
            LiveRun(hopline.load("copy"), *ends(side, url), ca_file=ca_file)
        assert any(heard) == is_trusted == ("ca_file" not in str(caught.value))


def test_nor_to_such_a_camera(tls_server):
    port, heard = tls_server
    for host, ca_file, is_trusted in TRUST:
        camera = f"camera:https://{host}:{port}/video"
        with pytest.raises(hopline.HoplineError, match="gives no picture"):
            LiveRun(hopline.load("copy"), camera, "out.mkv", ca_file=ca_file)
        assert any(heard) == is_trusted


def test_a_file_without_certificates_is_refused():
    with serving(lambda connection: None) as port:
        line = f"run copy -i in.wav -o rtmps://127.0.0.1:{port}/a --ca-file in.wav"
        assert "holds no certificate" in hopline_command(*line.split(), status=2).stderr


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("scheme", ["rtsp", "rtmp", "rtmps"])
def test_a_mute_server_is_given_up_after_the_timeout(scheme, side):
    with mute_server() as (port, _), pytest.raises(hopline.HoplineError, match=r"for 0\.3 s"):
        LiveRun(hopline.load("copy"), *ends(side, f"{scheme}://127.0.0.1:{port}/a/b"), timeout=0.3)


@pytest.mark.long
@pytest.mark.parametrize(
    "line",
    [
        "-i rtsp://{}/a -o out.wav",
        "-i camera:rtsp://{}/a -o out.mkv",
        "-i in.wav -o rtsp://{}/a",
        "-i in.wav -o rtmp://{}/a/b --reconnect",
    ],
)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_a_mute_server(line, stop):
    with mute_server() as (port, called):
        arguments = line.format(f"127.0.0.1:{port}").split()
        command = [*HOPLINE, "run", "copy", *arguments, "--timeout", "200"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert called.wait(60)
                process.send_signal(stop)
                assert "Traceback" not in process.communicate(timeout=10)[1]
            finally:
                process.kill()
    assert process.returncode >= 0 and not os.path.lexists("out.wav")


@pytest.mark.long
def test_a_mute_receiver_does_not_hold_up_the_rest_of_the_run():
    encode("long.wav", noise(60 * 8000), 8000)
    with mute_server() as (port, called):
        url = f"rtsp://127.0.0.1:{port}/a"
        with LiveRun(hopline.load("copy"), "long.wav", url, reconnect=True, timeout=200) as run:
            assert called.wait(60)
            wait_until(lambda: run.report()["seconds"] > 1)


@pytest.mark.loopback
@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_rtsp_is_read_over_the_transport_that_works(transport):
    with rtsp_camera(transport) as port:
        url = f"rtsp://127.0.0.1:{port}/camera"
        with LiveRun(hopline.load("copy"), url, "out.wav", duration=1) as run:
            run.wait()
    assert decode("out.wav").shape == (1, 8000) and decode("out.wav").any()


@pytest.mark.loopback
def test_datagrams_hold_whole_packets_also_when_the_url_has_a_query():
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        url = f"udp://127.0.0.1:{receiver.getsockname()[1]}?ttl=1"
        with LiveRun(hopline.load("copy"), make("a.y4m", "testsrc2=s=160x120:d=0.3"), url) as run:
            run.wait()
        receiver.settimeout(5)
        sizes = [len(receiver.recv(65536)) for _ in range(4)]
    assert max(sizes) == 1316 and not any(size % 188 for size in sizes)


@pytest.mark.long
def test_tracks_that_go_round_the_graph_arrive_as_they_were():
    codecs = ("aac", "eac3", "mp2", "dca")
    tracks = [word for n, codec in enumerate(codecs) for word in ("-map", 0, f"-c:a:{n}", codec)]
    ffmpeg("-t", 0.5, "-i", "in.wav", *tracks, "-strict", "experimental", "in.mkv")
    has_arrived = threading.Event()

    def keep(connection):
        Path("got.ts").write_bytes(connection.makefile("rb").read())
        has_arrived.set()

    with serving(keep) as port:
        with LiveRun(hopline.load("copy"), "in.mkv", f"tcp://127.0.0.1:{port}", track=1) as run:
            run.wait()
        assert has_arrived.wait(30)
    for track in (1, 2, 3):
        sent, got = (
            ffmpeg("-i", name, "-map", f"0:a:{track}", "-c", "copy", "-f", "data", "-")
            for name in ("in.mkv", "got.ts")
        )
        assert sent and got == sent
