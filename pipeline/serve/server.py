"""Listens, and turns a signal into a drain."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from hopline.errors import HoplineError
from hopline.serve import limits
from hopline.serve.app import create_app
from hopline.serve.service import Service
from hopline.serve.settings import Settings

log = logging.getLogger("hopline")
_READ_BYTES, _QUEUED_MESSAGES = 4096, 2
_PING_SECONDS, _CLOSE_SECONDS = 20, 15
_BEING_REFUSED = 32  # connections past the limit that still get an answer
_OTHER_FILES = 96
_SWITCH_SECONDS = 0.0005


class _HttpProtocol(H11Protocol):
    """uvicorn's limit counts only for plain requests, and only once they have come whole."""

    _request_timer: asyncio.TimerHandle | None = None

    def _is_over_limit(self, by: int = 0) -> bool:
        assert self.limit_concurrency is not None
        return len(self.connections) >= self.limit_concurrency + by

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._is_over_limit(by=_BEING_REFUSED):
            transport.abort()
        else:
            self._await_request()

    def _should_upgrade(self) -> bool:
        """Over the limit, a WebSocket stays a plain request, which uvicorn answers with 503."""
        return not self._is_over_limit() and super()._should_upgrade()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()
        self._request_timer = self.loop.call_later(limits.REQUEST_SECONDS, self._end_if_unused)

    def _end_if_unused(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if self in self.connections and not is_answering:  # an upgrade takes it out of these
            self.transport.close()


class _SocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket, made to bear floods and peers that do not read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # All frames of one read are parsed in one go, so a flood must come in small reads.
        transport.max_size = _READ_BYTES

    def data_received(self, data: bytes) -> None:
        if self.conn.parser_exc is None:
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        """uvicorn stops reading after every message, which costs two system calls.

        While few messages wait, we prevent that by telling it that reading has stopped already.
        """
        reads_on = not self.read_paused and self.queue.qsize() < _QUEUED_MESSAGES
        self.read_paused |= reads_on
        super().send_receive_event_to_app()
        self.read_paused &= not reads_on

    def handle_parser_exception(self) -> None:
        """Reads on, since closing on unread data would reset the socket and lose the reason."""
        assert self.conn.close_sent
        self.queue.put_nowait({"type": "websocket.disconnect", "code": self.conn.close_sent.code})
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.write_eof()
        self.transport.resume_reading()
        self.close_sent = True
        self.close_timer = self.loop.call_later(_CLOSE_SECONDS, self.transport.abort)

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        self.loop.call_later(_CLOSE_SECONDS, self.transport.abort)  # for a peer that never reads


class _Server(uvicorn.Server):
    """Leaves signals to us, since uvicorn would cut every stream at once."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _most_connections(slots: int) -> int:
    """Each is an open file. The limit on those is raised as far as is needed and allowed."""
    wanted = slots + limits.SPARE_CONNECTIONS
    if sys.platform == "win32":
        return wanted
    import resource

    reserved = _BEING_REFUSED + _OTHER_FILES
    files, (soft, hard) = wanted + reserved, resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - reserved, files // 4)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise HoplineError(
            f"cannot listen on {host}:{port}: {error.strerror}.\n"
            "Change the port option or the host option."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limits.end_when_peer_vanishes(listener)  # its connections inherit this
    return listener


def address(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def _on_signals(stop: asyncio.Event, hurry: asyncio.Event) -> None:
    """SIGTERM lets streams finish. Ctrl-C, or a second signal, flushes them now."""
    loop = asyncio.get_running_loop()

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT or stop.is_set():
            loop.call_soon_threadsafe(hurry.set)
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)


async def _serve(settings: Settings, host: str, port: int) -> None:
    service, stop, hurry = Service(settings), asyncio.Event(), asyncio.Event()
    frame_bytes = max(3 * width * height for width, height in settings.sizes)
    config = uvicorn.Config(
        create_app(service), http=_HttpProtocol, ws=_SocketProtocol,
        ws_max_size=max(limits.MESSAGE_BYTES, frame_bytes),
        ws_per_message_deflate=False, ws_ping_interval=_PING_SECONDS, ws_ping_timeout=None,
        lifespan="off", log_level="critical", server_header=False, proxy_headers=False,
        limit_concurrency=_most_connections(settings.slots or 0), timeout_graceful_shutdown=2,
    )  # fmt: skip
    server, listener = _Server(config), _listen(host, port)
    _on_signals(stop, hurry)
    url = address(host, listener.getsockname()[1])
    log.info("Listening on %s", url)
    listening = asyncio.create_task(server.serve([listener]))
    starting, stopping = asyncio.create_task(service.start()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
            gc.freeze()  # so that no collection walks all that was imported
            log.info("Ready, with room for %d stream(s). Open %s", service.slots, url)
            await stopping
            log.info("Draining %d stream(s).", service.streams)
            await service.drain(settings.drain_seconds, hurry)
            if server.server_state.tasks:  # the last output is on its way
                await asyncio.wait(server.server_state.tasks, timeout=0.5 if hurry.is_set() else 5)
    finally:
        server.should_exit = True
        await listening
        service.close()


def serve(settings: Settings, host: str, port: int) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    asyncio.run(_serve(settings, host, port))
