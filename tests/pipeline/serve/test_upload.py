"""The studio's socket for whole files: its results, its limits, and what it leaves behind."""

import contextlib
import json
import os

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from hopline.serve import limits
from hopline.serve.upload import threads_for_file

from support.graphs import graph_file, noise
from support.programs import decode, encode
from support.server import asking, read_to_end, serving, upload, wait_until

GAIN = "level: {type: gain, db: 0}"


@contextlib.contextmanager
def serving_files(folder):
    (temporary := folder / "tmp").mkdir()
    options = ("--rate", 8000, "--token", "sesame", "--max-file", 12)
    environment = os.environ | {"TMPDIR": str(temporary)}
    with serving(graph_file(folder, GAIN), *options, env=environment) as server:
        server.temporary = temporary
        server.left = lambda: list(temporary.glob("hopline-upload-*"))
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_files(tmp_path_factory.mktemp("upload")) as server:
        yield server


@pytest.mark.long
def test_a_file_of_620_seconds_comes_back_whole_and_nothing_of_it_stays(server, tmp_path):
    source = encode(tmp_path / "long.wav", noise(620 * 8000), 8000)
    files, said = upload(server, source.read_bytes(), suffix="/../x", settings={"level.db": -6})
    (result := tmp_path / "result.wav").write_bytes(files["result"])
    assert np.allclose(decode(result), decode(source) * 10 ** (-6 / 20), atol=2**-15)
    assert said["result"]["seconds"] == 620 and "end" in said and not server.left()


def test_a_file_needs_the_token_and_this_site(server):
    for query, origin in [("", None), ("token=sesame", "http://other.example")]:
        with pytest.raises(InvalidStatus, match=r"40[13]"):
            server.socket(query, "file", origin=origin).__enter__()
    assert server.get("/v1/graph?token=%20sesame%0A")[0] == 200


@pytest.mark.parametrize(
    ("size", "settings", "says"),
    [
        (12 * 2**20 + 1, {}, "up to 12 MiB"),
        (0, {}, "empty"),
        ("9", {}, "cannot read this message"),
        (9, {"level.type": "net.py:Net"}, "not a live parameter"),
        (9, {"latency": "1s"}, "not a live parameter"),
        (9, {"level.db": "other.wav"}, "wrong type"),
        (9, {"level.db": float("nan")}, "Give -120 to 60"),
    ],
)
def test_a_request_that_is_not_allowed_is_refused_before_anything_is_sent(
    server, size, settings, says
):
    with asking(server, size, settings=settings) as socket:
        _, (error,), _ = read_to_end(socket)
    assert says in error["message"] and not server.left()


def test_files_take_turns_and_one_that_leaves_or_oversends_leaves_nothing(server):
    with contextlib.ExitStack() as closing:
        first = closing.enter_context(asking(server, 9))
        assert json.loads(first.recv(60)) == {"type": "more", "bytes": 9}
        waiting = [closing.enter_context(asking(server, 9)) for _ in range(limits.WAITING_FILES)]
        assert {json.loads(each.recv(60))["type"] for each in waiting} == {"waiting"}
        assert upload(server, b"x")[1]["error"]["reason"] == "busy" and len(server.left()) == 1
        for each in waiting[1:]:
            each.close()
        first.send(bytes(10))
        assert read_to_end(first)[1][-1]["reason"] == "bad_request"
        assert json.loads(waiting[0].recv(60))["type"] == "more"
    wait_until(lambda: not server.left())


def test_a_server_that_cannot_store_a_file_says_so_and_takes_the_next(server, tmp_path):
    def first_message():
        with asking(server, 9) as socket:
            said = json.loads(socket.recv(60))
            return json.loads(socket.recv(60)) if said["type"] == "waiting" else said

    assert first_message()["type"] == "more"  # so it has chosen its temporary folder
    wait_until(lambda: not server.left())
    moved = server.temporary.rename(tmp_path / "moved")
    try:
        assert "No such file or directory" in first_message()["message"]
    finally:
        moved.rename(server.temporary)
    assert first_message()["type"] == "more"
    wait_until(lambda: not server.left())


def test_a_server_that_is_killed_leaves_no_file(tmp_path):
    with serving_files(tmp_path) as server, asking(server, 9) as socket:
        socket.recv(60)
        assert server.left()
        server.process.kill()
        wait_until(lambda: not server.left())


SCALE = """
import hopline

class Scale(hopline.HostNode):
    factor: hopline.Live[float] = 1.0

    def process(self, x):
        return self.factor * x
"""


@pytest.mark.long
def test_a_file_gets_the_served_graph_though_that_is_edited_on_disk(tmp_path):
    (code := tmp_path / "scale.py").write_text(SCALE)
    inner = graph_file(tmp_path, "a: {type: scale.py:Scale, factor: 0.5}", "inner.yaml")
    outer = graph_file(
        tmp_path, "a: {type: graph, path: inner.yaml}\nb: {type: scale.py:Scale, factor: 0.25}"
    )
    source = encode(tmp_path / "in.wav", x := noise(800), 8000, "-c:a", "pcm_f32le")
    with serving(outer, "--rate", 8000, forked=True) as server:
        inner.write_text(inner.read_text().replace("0.5", "2"))
        outer.unlink()
        code.write_text(f"{SCALE}# edited")
        files, said = upload(server, source.read_bytes())
    (result := tmp_path / "result.wav").write_bytes(files["result"])
    assert np.array_equal(decode(result)[0], x / 8)
    (warning,) = said["result"]["warnings"]
    assert warning.startswith("scale.py changed after the server started")


@pytest.mark.parametrize(
    ("option", "has_streams", "threads"),
    [(None, False, 8), (None, True, 7), (1, False, 1), (2, True, 2), (6, True, 2), (8, True, 1)],
)
def test_a_file_keeps_to_the_threads_option_and_leaves_streams_their_cores(
    option, has_streams, threads, monkeypatch
):
    monkeypatch.setattr("hopline.serve.upload.allowed_cores", lambda: 8)
    assert threads_for_file(option, has_streams) == threads
