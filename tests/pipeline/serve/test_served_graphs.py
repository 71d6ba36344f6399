"""Graphs of other kinds behind the endpoint: with nodes that fail or lag, events, and video."""

import threading
import time

import numpy as np
import pytest

import hopline
from hopline.tools import Client
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import graph_file, noise
from support.programs import hopline_command
from support.server import read_to_end, serving

END = '{"type": "end"}'
FRAGILE = """
import pathlib, time, hopline

class Fragile(hopline.HostNode):
    def open(self, inputs):
        while pathlib.Path(__file__).with_name("hold").exists():
            time.sleep(0.01)

    def process(self, x):
        if x.max() > 0.9:
            raise ValueError("too hot")
        return x
"""


def test_it_is_not_ready_while_it_compiles_and_a_node_s_failure_is_one_stream_s(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    (hold := tmp_path / "hold").touch()
    graph = graph_file(tmp_path, "node: {type: fragile.py:Fragile}")
    with serving(graph, "--slots", 2, until="Listening", forked=True) as server:
        assert server.get("/readyz") == (503, '{"ready":false,"status":"compiling"}')
        assert server.get("/healthz")[0] == 200
        threading.Timer(0.3, hold.unlink).start()
        with Client(server.url, 16000) as lucky, Client(server.url, 16000) as unlucky:
            head = lucky.push(noise(999))
            with pytest.raises(hopline.RunError, match="failed on this stream"):
                unlucky.push(np.ones(9, "f"))
                unlucky.flush()
            whole = np.concatenate([head, lucky.push(noise(999)), lucky.flush()])
        assert np.array_equal(whole, np.tile(noise(999), 2)) and "too hot" in server.log


LABOURED = """
import pathlib, time, hopline

class Laboured(hopline.HostNode):
    slow = True

    def process(self, x):
        while x.max() > 0.9 and pathlib.Path(__file__).with_name("hold").exists():
            time.sleep(0.01)
        return x
"""


@pytest.fixture(scope="module")
def laboured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laboured")
    (folder / "laboured.py").write_text(LABOURED)
    graph = graph_file(folder, "node: {type: laboured.py:Laboured}")
    with serving(graph, "--slots", 2, "--rate", 8000, forked=True) as server:
        server.hold = folder / "hold"
        yield server


def test_a_slow_node_answers_unprompted_and_its_ending_holds_no_one_up(laboured):
    laboured.hold.touch()
    with laboured.socket("rate=8000") as socket:
        socket.recv()
        socket.send(quiet := noise(99).tobytes())
        assert socket.recv(60) == quiet
        socket.send(loud := np.ones(99, "f").tobytes())
        socket.send(END)
        time.sleep(0.3)
        with Client(laboured.url, 8000, timeout=30) as other:
            assert not other.flush().size
        laboured.hold.unlink()
        assert read_to_end(socket)[:2] == ([loud], [{"type": "end"}])


def test_a_sender_that_is_faster_than_a_slow_node_loses_nothing(laboured):
    laboured.hold.touch()
    x = noise(20 * 8000)
    x[0] = 1  # which the node holds on to
    with Client(laboured.url, 8000) as client:
        threading.Timer(1, laboured.hold.unlink).start()
        assert np.array_equal(np.append(client.push(x), client.flush()), x)


def test_another_form_is_compiled_when_it_is_first_asked_for(laboured):
    x = noise(2, 999)
    with Client(laboured.url, 44100, 2) as client:
        assert np.array_equal(np.hstack([client.push(x), client.flush()]), x)


def test_events_equal_those_of_the_file_run():
    x = read_mono(CLIP, 16000)
    with (
        serving("vad", "--rate", 16000, forked=True) as server,
        Client(server.url, 16000) as client,
    ):
        assert client.push(x).size + client.flush().size == 0
    wanted = hopline.load("vad").process(x, 16000)
    assert wanted and [(e.type, e.start) for e in client.events] == [
        (e.type, e.start) for e in wanted
    ]


def test_frames_equal_those_of_the_file_run_and_a_bad_one_is_refused(tmp_path):
    nodes = (
        "in: {type: video_in}\nsmall: {type: resize, width: 16, height: 12}\nout: {type: video_out}"
    )
    graph = graph_file(tmp_path, nodes)
    frames = np.random.default_rng(0).integers(0, 256, (5, 24, 32, 3), np.uint8)
    with serving(graph, "--size", "32x24", forked=True) as server:
        with server.socket("width=32&height=24") as socket:
            for message in [*map(np.ndarray.tobytes, frames), END]:
                socket.send(message)
            assert (
                b"".join(read_to_end(socket)[0])
                == hopline.load(graph).process(frames, 30).tobytes()
            )
        with server.socket("width=32&height=24&format=jpeg") as socket:
            socket.send(b"\xff\xd8 not a picture")
            assert read_to_end(socket)[2].code == 1007


@pytest.mark.parametrize(
    ("graph", "says"), [("encode", "cannot be served"), ("subtitle", "joins sound")]
)
def test_a_graph_that_no_socket_can_carry_is_refused(graph, says):
    assert says in hopline_command("serve", graph, "--port", 0, status=2).stderr
