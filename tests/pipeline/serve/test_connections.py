"""How many connections a server holds, and what a client trusts and tells."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess
import sys
import threading
import traceback
from urllib.parse import urlsplit

import pytest
import uvicorn
from websockets.sync.client import connect
from websockets.sync.server import serve

import hopline
from hopline.serve.ray_pacing import Pacing, Receipts
from hopline.tools import Client

from support.graphs import noise
from support.programs import require
from support.server import read_to_end, serving, wait_until
from support.streams import assert_close

OPEN_FILES, MOST_CONNECTIONS, BEING_REFUSED = 192, 64, 32
READY = {"type": "ready", "delay": 0, "parameters": {}, "output": None, "channels": 1}


@pytest.fixture(scope="module")
def server():
    if sys.platform == "win32":
        pytest.skip("needs a limit on open files")
    import resource

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

    arguments = ("--slots", 2, "--rate", "16k", "--token", "sesame")
    with serving("copy", *arguments, preexec_fn=limit_files) as server:
        yield server


def is_closed(connection, seconds):
    connection.settimeout(seconds)
    try:
        return not connection.recv(1)
    except TimeoutError:
        return False
    except ConnectionError:
        return True


@pytest.mark.long  # it waits out the 10 s that a request may take
def test_connections_are_bounded_and_silent_ones_are_closed(server):
    x, address = noise(999), ("127.0.0.1", urlsplit(server.url).port)
    with Client(server.url, 16000, token="sesame") as early, contextlib.ExitStack() as closing:

        def dial(count):
            return [closing.enter_context(socket.create_connection(address)) for _ in range(count)]

        silent = dial(MOST_CONNECTIONS)
        silent[0].sendall(b"GET / HTTP/1.1\r\n")  # half a request is no better
        with pytest.raises(hopline.PoolFull, match="no more connections"):
            Client(server.url, 16000, token="sesame")
        assert is_closed(dial(BEING_REFUSED + 1)[-1], 5)
        assert not is_closed(silent[1], 0.01)
        assert all(is_closed(connection, 30) for connection in silent)
        assert_close([*early.push(x), *early.flush()], x)
    wait_until(lambda: server.get("/healthz")[0] == 200)
    Client(f"{server.url}/?token=sesame", 16000).close()


@pytest.mark.parametrize(
    "url",
    [
        "http://me:SECRET@{server}/SECRET?token=SECRET",
        "{server}/?token=SECRET",
        "https://{server}/SECRET",
        "htps://{server}/SECRET",
        "http://SECRET@{server}",
        "http://me:SECRET/x@{server}",
        "http://{closed}/SECRET?key=SECRET",
    ],
)
def test_an_error_shows_no_more_of_a_url_than_its_host(url, server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        places = {"server": urlsplit(server.url).netloc}
        url = url.format(closed=f"127.0.0.1:{unused.getsockname()[1]}", **places)
        with pytest.raises(hopline.HoplineError, match="cannot connect to") as caught:
            Client(url, 16000, timeout=20)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + server.log


def test_a_token_that_no_header_can_carry_is_not_shown(server):
    with pytest.raises(hopline.HoplineError, match="line break") as caught:
        Client(server.url, 16000, token="SECRET\n")
    assert "SECRET" not in str(caught.value)


def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path):
    require("openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command += " -out own.pem -subj /CN=own -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), check=True, capture_output=True, cwd=tmp_path)
    tls, ca_file, tokens = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "own.pem", []
    tls.load_cert_chain(ca_file, tmp_path / "key.pem")

    def greet(connection):
        tokens.append(connection.request.headers["Authorization"])
        connection.send(json.dumps(READY))

    with serve(greet, "127.0.0.1", 0, ssl=tls) as secure:
        threading.Thread(target=secure.serve_forever, daemon=True).start()
        port = secure.socket.getsockname()[1]
        with pytest.raises(hopline.HoplineError, match=r"not trusted.*\n.*ca_file="):
            Client(f"https://127.0.0.1:{port}", 16000, token="first")
        with pytest.raises(hopline.HoplineError, match=r"not trusted .Hostname mismatch"):
            Client(f"https://localhost:{port}", 16000, token="second", ca_file=ca_file)
        with pytest.raises(hopline.HoplineError, match="has no TLS"):
            Client(f"127.0.0.1:{port}", 16000, token="third", ca_file=ca_file)
        with pytest.raises(hopline.HoplineError, match="holds no certificate"):
            Client(f"https://127.0.0.1:{port}", 16000, ca_file=tmp_path / "key.pem")
        Client(f"https://127.0.0.1:{port}", 16000, token="last", ca_file=ca_file).close()
    assert tokens == ["Bearer last"]


def test_ray_s_proxy_closes_a_stream_that_leaves_its_output_unread():
    """Through Ray itself, this much output takes a minute. Its proxy is uvicorn, as here."""
    is_released = threading.Event()

    async def replica(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        for _ in range(64):
            await send({"type": "websocket.send", "bytes": bytes(2**20)})
            await asyncio.sleep(0)
        if (await receive())["type"] == "websocket.disconnect":
            is_released.set()

    proxy = uvicorn.Server(
        uvicorn.Config(Pacing(Receipts(replica)), lifespan="off", log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=proxy.run, args=([listener],))).start()
        try:
            url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
            with connect(url, max_queue=1, max_size=None, compression=None, proxy=None) as stream:
                assert is_released.wait(30)
                data, texts, close = read_to_end(stream)
        finally:
            proxy.should_exit = True
            thread.join()
    assert len(data) < 32 and (texts[-1]["reason"], close.code) == ("backlog", 1008)
