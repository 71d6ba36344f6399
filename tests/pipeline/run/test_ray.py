"""Batches and the endpoint on a two-node Ray cluster."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hopline
from hopline.tools import Client

from support.batches import files_in, held_graph, held_processes, write_inputs
from support.graphs import graph_file, noise
from support.peers import free_port
from support.programs import HOPLINE, ROOT, decode, encode, hopline_command
from support.server import read_to_end, serving, upload, wait_until
from support.streams import assert_close


@pytest.fixture(scope="module")
def cluster():
    """The address, and an environment that keeps Ray on the loopback."""
    with tempfile.TemporaryDirectory() as home:  # Ray's sockets need a short path
        # Without this file, the head node asks cloud metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it reports that reports are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # every node's address is then 127.0.0.1
        }
        command = [sys.executable, "-P", ROOT / "tests/support/ray_cluster.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment


@pytest.mark.long
def test_killing_a_worker_in_mid_batch_loses_no_file_and_leaves_none_half_written(
    cluster, tmp_path
):
    address, environment = cluster
    write_inputs(tmp_path / "in", 5)
    arguments = ("run", held_graph(tmp_path).name, "-i", "in", "-o", "out", "--ray", address)
    with subprocess.Popen([*HOPLINE, *arguments], cwd=tmp_path, env=environment) as process:
        try:
            wait_until(lambda: len(held_processes(tmp_path)) == 2)  # one on each node
            drafts = [*tmp_path.glob("out/.hopline/*/*/.*.part")]
            assert len(drafts) == 2 and all(path.stat().st_size for path in drafts)
            os.kill(held_processes(tmp_path)[0], signal.SIGKILL)
            assert files_in(tmp_path / "out") == []
        finally:
            (tmp_path / "hold").unlink()
    assert process.returncode == 0 and not list(tmp_path.rglob("*.part"))
    assert files_in(tmp_path / "out") == files_in(tmp_path / "in")
    for name in files_in(tmp_path / "in"):
        assert np.array_equal(decode(tmp_path / "out" / name), decode(tmp_path / "in" / name))
    assert "Skipped 5" in hopline_command(*arguments[:-2], cwd=tmp_path).stderr


@pytest.mark.long
def test_replicas_serve_the_same_endpoint(cluster):
    address, environment = cluster
    loaded = hopline.load("denoise")
    arguments = f"--ray {address} --replicas 2 --slots 2 --rate 16000 --token sesame".split()
    with serving("denoise", *arguments, port=free_port(), env=environment) as server:
        assert server.get("/")[0] == 200 and server.get("/v1/graph")[0] == 401
        assert server.get("/", Host="rebound.example")[0] == 403
        with contextlib.ExitStack() as closing:
            clients = []

            def join():
                with contextlib.suppress(hopline.PoolFull):
                    clients.append(closing.enter_context(Client(server.url, 16000, token="sesame")))
                return len(clients) == 4  # more than one replica holds

            wait_until(join)
            with pytest.raises(hopline.PoolFull):
                Client(server.url, 16000, token="sesame")
            for seed, client in enumerate(clients):
                x = noise(9000, seed=seed)
                wanted = loaded.process(x, 16000)
                assert_close(np.append(client.push(x), client.flush()), wanted)
        server.process.terminate()
        assert server.process.wait(120) == 0


STUCK = """
import pathlib, time, hopline

class Stuck(hopline.HostNode):
    def process(self, chunk):
        while chunk.any() and pathlib.Path(__file__).with_name("hold").exists():
            time.sleep(0.02)
        return chunk
"""


def unread_by_peer(connection):
    """The bytes that wait in Linux's receive buffer at the other end, which can grow to 32 MiB."""
    ports = [f"{port:04X}" for _, port in (connection.getpeername(), connection.getsockname())]
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        _, local, remote, _, queues, *_ = line.split()
        if [local[-4:], remote[-4:]] == ports:
            return int(queues.partition(":")[2], 16)
    raise AssertionError("the connection has gone")


@pytest.mark.long
def test_a_fast_sender_is_slowed_and_loses_nothing(cluster, tmp_path):
    address, environment = cluster
    (tmp_path / "stuck.py").write_text(STUCK)
    graph = graph_file(tmp_path, "s: {type: 'stuck.py:Stuck'}")
    arguments = ("--ray", address, "--replicas", 1, "--slots", 1, "--rate", 16000)
    with serving(graph, *arguments, port=free_port(), env=environment) as server:
        packet, sent = noise(2**18).tobytes(), []
        with server.socket("rate=16000&token=SECRET", ping_interval=None) as stream:

            def send_all():
                sent.extend(stream.send(packet) for _ in range(14))
                stream.send('{"type": "end"}')

            def has_stalled():
                before = len(sent)
                time.sleep(1)
                return len(sent) == before

            # The operating system's buffers must not hide whether the proxy reads.
            stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
            stream.recv()
            (tmp_path / "hold").touch()
            threading.Thread(target=send_all, daemon=True).start()
            wait_until(has_stalled)
            read_by_proxy = len(sent) - unread_by_peer(stream.socket) / len(packet)
            (tmp_path / "hold").unlink()
            data, _, close = read_to_end(stream)
        assert read_by_proxy < 13 and close.code == 1000 and b"".join(data) == 14 * packet
        # A file from the studio, which is longer than what the proxy reads ahead.
        source = encode(tmp_path / "in.wav", x := noise(2**20), 48000, "-c:a", "pcm_f32le")
        files, _ = upload(server, source.read_bytes())
        (result := tmp_path / "result.wav").write_bytes(files["result"])
        assert np.array_equal(decode(result)[0], x)
        server.process.terminate()
        assert server.process.wait(120) == 0
    logs = [
        path for path in Path(environment["RAY_TMPDIR"]).glob("ray/*/logs/**/*") if path.is_file()
    ]
    assert logs and not any(b"SECRET" in path.read_bytes() for path in logs)


def test_a_cluster_that_is_not_there_is_named_at_once(tmp_path):
    write_inputs(tmp_path / "in", 1)
    arguments = ("-i", tmp_path / "in", "-o", tmp_path / "out", "--ray", f"127.0.0.1:{free_port()}")
    assert "cannot reach Ray" in hopline_command("run", "copy", *arguments, status=2).stderr
