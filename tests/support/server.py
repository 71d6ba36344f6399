"""`hopline serve` in a process of its own, on a free port of the loopback."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from support.programs import HOPLINE, forked_python


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    def await_line(self, start):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(rf"{start}.*(http://\S+)/\n", self.log)

        self.url = wait_until(found, 200)[1]

    def get(self, path, **headers):
        request = urllib.request.Request(self.url + path, headers=headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **headers):
        text = self.get("/metrics", **headers)[1]
        found = re.search(rf"^hopline_{re.escape(name)} (\S+)$", text, re.M)
        return float(found[1]) if found else 0

    def socket(self, query="rate=16000", route="stream", **options):
        url = f"{self.url.replace('http', 'ws')}/v1/{route}?{query}"
        return connect(url, **{"max_size": None, "max_queue": None, "proxy": None} | options)


@contextlib.contextmanager
def serving(graph, *arguments, until="Ready", port=0, forked=False, **options):
    """A `forked` server has no imports to pay for, but its process takes no signals."""
    program = [*forked_python(), "-m", "hopline.tools"] if forked else HOPLINE
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        command = [*program, "serve", *map(str, (graph, "--port", port, *arguments))]
        process = subprocess.Popen(command, stderr=file, **options)
        try:
            (server := Server(process, log)).await_line(until)
            yield server
            assert "Traceback" not in server.log
        finally:
            process.kill()
            process.wait()


def read_to_end(socket):
    """The binary messages, the text messages, and the close frame."""
    data, texts = [], []
    try:
        while True:
            message = socket.recv(120)
            if isinstance(message, bytes):
                data.append(message)
            else:
                texts.append(json.loads(message))
    except ConnectionClosed as closed:
        return data, texts, closed.rcvd


@contextlib.contextmanager
def asking(server, size, suffix=".wav", settings=None):
    """A socket that has asked to send a file, as the studio does."""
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
