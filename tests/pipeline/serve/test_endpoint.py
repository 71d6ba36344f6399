"""The WebSocket endpoint, through a real server and real sockets."""

import contextlib
import itertools
import json
import signal
import socket as sockets
import struct
import time

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import hopline
from hopline.serve import limits, wire
from hopline.tools import Client
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.graphs import noise
from support.programs import decode, encode, ffmpeg, hopline_command
from support.server import read_to_end, serving, wait_until
from support.streams import assert_close, random_cuts

END = '{"type": "end"}'


@pytest.fixture(scope="module")
def denoiser():
    with serving("denoise", "--slots", 3, "--rate", "16k", forked=True) as server:
        yield server


@pytest.fixture
def server(denoiser):
    wait_until(lambda: denoiser.metric("streams") == 0)
    return denoiser


def through(server, x, rate=16000, **options):
    with Client(server.url, rate, 1 if x.ndim == 1 else len(x), **options) as client:
        cuts = itertools.pairwise(random_cuts(x.shape[-1], 0))
        return np.concatenate([*(client.push(x[..., a:b]) for a, b in cuts), client.flush()], -1)


def assert_still_serves(server):
    x = noise(4000)
    assert_close(through(server, x), hopline.load("denoise").process(x, 16000))


@pytest.mark.parametrize(
    ("rate", "channels"), [(16000, 1), pytest.param(44100, 2, marks=pytest.mark.long)]
)
def test_output_over_the_socket_equals_the_file_run(server, rate, channels, tmp_path):
    x = np.stack([np.roll(read_mono(CLIP, rate)[: 3 * rate], 999 * c) for c in range(channels)])
    source = encode(tmp_path / "in.wav", x, rate, "-c:a", "pcm_f32le")
    hopline_command("run", "denoise", "-i", source, "-o", tmp_path / "out.wav")
    assert_close(through(server, x, rate), decode(tmp_path / "out.wav", channels), 1e-4)


def test_packets_may_split_a_sample_and_pause_and_come_in_bursts(server):
    data = (x := noise(20000)).tobytes()
    with server.socket() as socket:
        ready = json.loads(socket.recv())
        for index, (a, b) in enumerate(itertools.pairwise([0, *random_cuts(len(data), 1, 400)])):
            socket.send(data[a:b])
            time.sleep(0.4 * (index == 200))
        socket.send(END)
        chunks, texts, close = read_to_end(socket)
    assert (ready["type"], ready["delay"], ready["latency_ms"]["algorithmic"]) == ("ready", 512, 32)
    assert ready["parameters"].keys() == {"strength", "gain", "bypass"}
    assert (texts, close.code) == ([{"type": "end"}], 1000)
    assert_close(np.frombuffer(b"".join(chunks), "f"), hopline.load("denoise").process(x, 16000))


@pytest.mark.parametrize("law", ["mulaw", "alaw"])
def test_g711_means_what_it_does_to_ffmpeg(law):
    codes = bytes(range(256))
    levels = np.frombuffer(ffmpeg("-f", law, "-i", "-", "-f", "f32le", "-", input=codes), "f")
    assert np.array_equal(wire.samples_from(codes, law, 1)[0], levels)
    x = np.linspace(-1.2, 1.2, 5001, dtype="f")
    back = wire.samples_from(wire.bytes_from(x[None], law), law, 1)[0]
    assert np.all(abs(back - x) <= abs(levels - x[:, None]).min(1) + 1 / 32768)


@pytest.mark.parametrize("form", ["s16", "mulaw", "alaw"])
def test_integer_formats_go_both_ways(server, form):
    x = wire.samples_from(wire.bytes_from(read_mono(CLIP, 16000)[None, :30000], form), form, 1)
    wanted = hopline.load("denoise").process(x, 16000)
    assert_close(through(server, x, format=form), wanted, 1e-3 if form == "s16" else 0.04)


def test_a_gap_is_silence_and_a_setting_is_one_stream_s_own(server):
    x, graph = noise(8000), hopline.load("denoise")
    with Client(server.url, 16000) as ours, Client(server.url, 16000) as other:
        parts = [ours.push(x)]
        ours.gap(3000)
        ours.set("gain", -20)
        parts += [ours.push(x), ours.flush()]
        assert_close(np.append(other.push(x), other.flush()), graph.process(x, 16000))
    with graph.open(16000) as stream:
        head = stream.push(np.append(x, np.zeros(3000, "f")))
        stream.set("gain", -20)
        assert_close(np.concatenate(parts), np.concatenate([head, stream.push(x), stream.flush()]))


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("model", "other.safetensors", "not a live parameter"),
        ("flow.model", "other.safetensors", "not a live parameter"),
        ("strenght", 1, "Did you mean 'strength'"),
        ("gain", 1000, "less than or equal to 60"),
        ("gain", float("nan"), "finite"),
    ],
)
def test_a_bad_setting_is_named_and_the_stream_goes_on(server, name, value, says):
    with Client(server.url, 16000) as client:
        with pytest.raises(hopline.HoplineError, match=says) as caught:
            client.set(name, value)
        assert "/" not in str(caught.value)
        assert len(client.push(noise(999))) + len(client.flush()) == 999


@pytest.mark.parametrize(
    ("query", "says"),
    [
        ("", "the URL has no rate"),
        ("rate=16001", "Choose from: 8000"),
        ("rate=16000&channels=999", "Choose from: 1, 2"),
        ("rate=16000&format=ulaw", "Did you mean 'mulaw'"),
        ("rate=16000&graph=copy", "may not set 'graph'"),
        ("width=320&height=180", "takes no video"),
    ],
)
def test_a_bad_query_is_refused_with_its_fix(server, query, says):
    with server.socket(query) as socket:
        _, (error,), close = read_to_end(socket)
    assert says in error["message"] and close.code == 1008 and "bad_request" in close.reason


def test_a_full_server_refuses_until_a_slot_is_free(server):
    with contextlib.ExitStack() as closing:
        clients = [closing.enter_context(Client(server.url, 16000)) for _ in range(3)]
        assert server.get("/readyz") == (503, '{"ready":false,"status":"full"}')
        assert server.get("/healthz")[0] == 200 and server.metric("streams") == 3
        with pytest.raises(hopline.PoolFull, match="full"):
            Client(server.url, 16000)
        before = server.metric("hops_total")
        assert len(clients[0].push(noise(1, 2560)).T) + len(clients[0].flush().T) == 2560
        assert server.get("/readyz")[0] == 200 and server.metric("hops_total") == before + 10
        assert_still_serves(server)
    assert server.metric('connections_closed_total{reason="full"}') == 1


@pytest.mark.parametrize(
    ("messages", "code", "reason"),
    [
        ([(noise(999) * 32768).tobytes()], 1007, "bad_data"),
        ([bytes(limits.MESSAGE_BYTES + 1)], 1009, "exceeds limit"),
        (["x" * (limits.TEXT_BYTES + 1)], 1009, "too_large"),
        (['{"type": "stats"}'] * 40_000, 1008, "too_fast"),
    ],
    ids=["scale", "size", "text", "rate"],
)
def test_a_limit_closes_with_its_reason_and_costs_one_slot(server, messages, code, reason):
    with server.socket() as socket:
        with contextlib.suppress(ConnectionClosed):
            for message in messages:
                socket.send(message)
        close = read_to_end(socket)[2]
    assert close.code == code and reason in close.reason
    assert_still_serves(server)


def test_a_vanished_client_frees_its_slot(server):
    with server.socket() as socket:
        socket.recv()
        socket.send(noise(99999).tobytes())
        socket.socket.setsockopt(sockets.SOL_SOCKET, sockets.SO_LINGER, struct.pack("ii", 1, 0))
        socket.socket.shutdown(sockets.SHUT_RDWR)
    wait_until(lambda: server.metric("streams") == 0)
    assert_still_serves(server)


def test_random_messages_get_answers_and_no_traceback(server):
    rng = np.random.default_rng(0)
    keys = [
        '{"type":',
        '"set"',
        '"gap"',
        '"stats"',
        ',"name":',
        '"gain"',
        ',"value":',
        ',"samples":',
    ]
    values = ["1e999", "-1", "9" * 400, "NaN", "null", "true", "[", "]", "}", '"\\ud800"', "7"]
    pieces = [*keys, *values, "[" * 2000]
    texts = ["".join(rng.choice(pieces, rng.integers(1, 8)))[:4000] for _ in range(300)]
    texts += [
        f'{{"type":"set","name":{a},"value":{b}}}'
        for a in ('"gain"', '"bypass"', '"\\ud800"')
        for b in pieces
    ]
    texts += [f'{{"type":"gap","samples":{a}}}' for a in pieces]
    with server.socket() as socket:
        for message in [*texts, np.full(999, np.nan, "f").tobytes(), '{"type":"stats"}', END]:
            socket.send(message)
        chunks, answers, close = read_to_end(socket)
    assert close.code == 1000 and np.isfinite(np.frombuffer(b"".join(chunks), "f")).all()
    assert sum(answer["type"] == "error" for answer in answers) > 300
    for seed in range(10):
        with server.socket(f"rate=16000&format={[*wire.SAMPLE_BYTES][seed % 4]}") as socket:
            with contextlib.suppress(ConnectionClosed):
                socket.send(np.random.default_rng(seed).bytes(1 + 999 * seed))
                socket.send(END)
            assert read_to_end(socket)[2].code in (1000, 1007)
    assert "Traceback" not in server.log


def test_other_sites_are_kept_out(server):
    assert server.get("/", Host="rebound.example")[0] == 403
    assert server.get("/", Host="localhost@rebound.example")[0] == 403
    assert server.get("/metrics", Origin="http://other.example")[0] == 403
    assert server.get("/v1/graph.svg?rate=8000", **{"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert server.get("/studio/..%2Fapp.py")[0] == 404
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        with pytest.raises(InvalidStatus, match="403"):
            server.socket(origin=origin).__enter__()
    with server.socket(origin=server.url) as socket:
        assert json.loads(socket.recv())["type"] == "ready"


def test_any_address_but_loopback_needs_a_token():
    done = hopline_command("serve", "copy", "--host", "0.0.0.0", status=2)
    assert "needs a token" in done.stderr


def test_a_token_guards_all_but_the_page_and_the_probes():
    allowed = ("--allow-host", "studio.example", "--allow-origin", "https://app.example")
    with serving("copy", "--token", "sesame", *allowed, forked=True) as server:
        statuses = [server.get(p)[0] for p in ("/", "/healthz", "/readyz", "/metrics", "/v1/graph")]
        assert statuses == [200, 200, 200, 401, 401]
        assert (
            server.get("/metrics", Authorization="Bearer sesame", Host="studio.example")[0] == 200
        )
        for token in (None, "sesam", "sésame"):
            with pytest.raises(hopline.HoplineError, match="token is missing or wrong"):
                Client(server.url, 16000, token=token)
        assert np.array_equal(through(server, noise(999), token="sesame"), noise(999))
        with server.socket("rate=16000&token=sesame", origin="https://app.example") as socket:
            assert json.loads(socket.recv())["type"] == "ready"
        assert "sesame" not in server.log


def test_an_idle_client_gets_its_output_and_one_that_never_reads_loses_its_slot():
    with serving("copy", "--idle-timeout", 2, "--slots", 2, forked=True) as server:
        with server.socket() as socket:
            socket.send(noise(99).tobytes())
            chunks, _, close = read_to_end(socket)
        assert chunks == [noise(99).tobytes()] and close.code == 1008 and "idle" in close.reason
        with server.socket(max_queue=1, close_timeout=1) as socket:
            wait_until(lambda: socket.send(bytes(2**20)) or not server.metric("streams"))
            assert np.array_equal(through(server, noise(999)), noise(999))
            assert "backlog" in read_to_end(socket)[2].reason


def test_sigterm_lets_streams_finish_and_then_flushes_the_rest():
    x = noise(5000)
    with serving("denoise", "--rate", 16000, "--drain-timeout", 3) as server:
        with Client(server.url, 16000) as finishing, server.socket() as staying:
            staying.recv()
            staying.send(x.tobytes())
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "draining" in server.get("/readyz")[1])
            with pytest.raises(hopline.PoolFull, match="shutting down"):
                Client(server.url, 16000)
            wanted = hopline.load("denoise").process(x, 16000)
            assert_close(np.append(finishing.push(x), finishing.flush()), wanted)
            chunks, texts, close = read_to_end(staying)
        assert_close(np.frombuffer(b"".join(chunks), "f"), wanted)
        assert texts[0] == {"type": "draining", "seconds": 3} and close.code == 1001
        assert server.process.wait(30) == 0
