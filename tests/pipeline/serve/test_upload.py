"""The studio's socket for whole files: its results, its limits, and what it leaves behind."""

import contextlib
import json
import os
import socket as sockets

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

import hopline
from hopline.run.recipe import Recipe
from hopline.serve import comparison, file_job, limits, offer
from hopline.serve.overview import Overview
from hopline.serve.upload import threads_for_file

from support.graphs import graph_file, load, noise, tone
from support.programs import decode, encode, ffmpeg
from support.server import read_to_end, serving, wait_until

pytestmark = pytest.mark.xdist_group("upload")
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


@contextlib.contextmanager
def asking(server, size, suffix=".wav", settings=None):
    with server.socket("token=sesame", "file") as socket:
        request = {"type": "file", "bytes": size, "suffix": suffix, "set": settings or {}}
        socket.send(json.dumps(request))
        yield socket


def upload(server, content, **request):
    """The files by their roles, and the last message of each type."""
    files, said, pieces = {}, {}, []
    with asking(server, len(content), **request) as socket:
        while not said.keys() & {"end", "error"}:
            if isinstance(data := socket.recv(120), bytes):
                pieces.append(data)
                socket.send('{"type": "more"}')
                continue
            message = json.loads(data)
            said[message["type"]] = message
            if message["type"] == "more":
                socket.send(content[: message["bytes"]])
                content = content[message["bytes"] :]
            elif message["type"] == "file":
                files[message["role"]], pieces = b"".join(pieces), []
    return files, said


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

    def check_setting(self):
        if self.factor < 0:
            raise hopline.HoplineError("it cannot invert.")

    def process(self, x):
        return self.factor * x
"""


def test_a_file_gets_the_served_graph_though_that_is_edited_on_disk(tmp_path):
    (code := tmp_path / "scale.py").write_text(SCALE)
    inner = graph_file(tmp_path, "a: {type: scale.py:Scale, factor: 0.5}", "inner.yaml")
    outer = graph_file(
        tmp_path, "a: {type: graph, path: inner.yaml}\nb: {type: scale.py:Scale, factor: 0.25}"
    )
    source = encode(tmp_path / "in.wav", x := noise(800), 8000, "-c:a", "pcm_f32le")
    with serving(outer, "--rate", 8000) as server:
        inner.write_text(inner.read_text().replace("0.5", "2"))
        outer.unlink()
        code.write_text(f"{SCALE}# edited")
        files, said = upload(server, source.read_bytes())
    (result := tmp_path / "result.wav").write_bytes(files["result"])
    assert np.array_equal(decode(result)[0], x / 8)
    (warning,) = said["result"]["warnings"]
    assert warning.startswith("scale.py changed after the server started")


def test_a_node_may_refuse_a_setting_for_a_file_as_it_may_for_a_stream(tmp_path):
    (tmp_path / "scale.py").write_text(SCALE)
    source = encode(tmp_path / "upload.wav", noise(800), 8000)
    with pytest.raises(hopline.HoplineError, match="node 'a': it cannot invert"):
        run_job(tmp_path, source, "a: {type: scale.py:Scale}", **{"a.factor": -1})


@pytest.mark.parametrize(
    ("option", "has_streams", "threads"),
    [(None, False, 8), (None, True, 7), (1, False, 1), (2, True, 2), (6, True, 2), (8, True, 1)],
)
def test_a_file_keeps_to_the_threads_option_and_leaves_streams_their_cores(
    option, has_streams, threads, monkeypatch
):
    monkeypatch.setattr("hopline.serve.upload.allowed_cores", lambda: 8)
    assert threads_for_file(option, has_streams) == threads


def run_job(folder, source, nodes=GAIN, **settings):
    return file_job.run(Recipe(str(graph_file(folder, nodes)), settings), source)


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile private.wav\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{file}\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>{url}</BaseURL></MPD>',
}


@pytest.mark.parametrize("kind", PLAYLISTS)
@pytest.mark.parametrize("name", ["upload", "upload.wav"])
def test_a_playlist_leads_to_no_other_file_or_host(tmp_path, kind, name):
    private = encode(tmp_path / "private.wav", noise(800), 8000)
    with sockets.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        (tmp_path / name).write_text(PLAYLISTS[kind].format(file=private, url=url))
        with pytest.raises(hopline.HoplineError, match="not a playlist"):
            run_job(tmp_path, tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("limit", "value", "says"),
    [("FILE_HOURS", 1e-4, "hours"), ("FILE_RATE", 4000, "4000 Hz"), ("CHANNELS", 1, "1 channels")],
)
def test_a_small_file_that_holds_too_much_is_refused(tmp_path, monkeypatch, limit, value, says):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(hopline.HoplineError, match=says):
        run_job(tmp_path, encode(tmp_path / "upload.flac", noise(2, 8000), 8000))


def test_the_comparison_holds_both_sides_in_step_at_the_result_s_rate(tmp_path):
    x = tone(440, 8000)
    source = encode(tmp_path / "upload.wav", x, 8000)
    outcome = run_job(tmp_path, source, "wide: {type: resample, rate: 16000}")
    before, after = decode(comparison.make(source, outcome).media, 2)
    assert len(after) == 16000 and np.allclose(after, decode(outcome.result)[0], atol=1e-4)
    assert np.allclose(before, after, atol=1e-3)


def test_a_film_is_compared_at_its_true_shape_within_720p_and_with_its_sound(tmp_path):
    squeezed = ("-f", "lavfi", "-i", "color=red:1440x1080:10:0.2,setsar=4/3")
    ffmpeg(*squeezed, "-f", "lavfi", "-i", "sine=d=0.2", source := tmp_path / "upload.mp4")
    outcome = run_job(tmp_path, source, "in: {type: video_in}\nout: {type: video_out}")
    layout = comparison.make(source, outcome).layout
    assert layout["sizes"] == [(1280, 720)] * 2 and layout["sound"]["channels"] == 1


def test_the_overview_shows_a_tone_when_and_where_it_is_whatever_the_blocks():
    x = np.zeros((2, 80000), "f")
    x[1, 40000:] = tone(1000, 8000, 5, 0.01)
    whole, cut = Overview(8000, 10), Overview(8000, 10)
    whole.add(x)
    for block in np.array_split(x, 777, 1):
        cut.add(block)
    levels = whole.levels()
    assert (
        np.array_equal(levels, cut.levels()) and not levels[0].any() and not levels[1, :447].any()
    )
    assert (levels[1, 453:].argmax(1) == 1000 * whole.layout["window"] // 8000).all()


def test_a_graph_that_the_studio_cannot_feed_says_why(tmp_path):
    nodes = "near: {type: audio_in}\nfar: {type: audio_in}\nmix: {type: mix, from: [near, far]}"
    with pytest.raises(
        hopline.HoplineError, match=r"since it has several inputs of audio(?s:.*)run"
    ):
        offer.sources_by_kind(load(tmp_path, nodes))
