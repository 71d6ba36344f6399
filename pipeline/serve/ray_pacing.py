"""Gives a stream behind Ray's proxy the flow control that a socket of our own has.

Ray reads and writes through queues without a limit, so a fast sender, or one that does not read,
would fill the memory of the proxy and the replica. `Receipts` runs in the replica, and reports how
much input it has taken in. `Pacing` runs in the proxy, and reads the socket only that far ahead.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import pkgutil
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hopline.serve import limits
from hopline.serve.refusals import Close, unread_output

CLUSTER_CALLBACK = "HOPLINE_CLUSTER_PROXY_CALLBACK"
"""The environment variable that names the cluster's own middlewares, which ours are added to."""
_RECEIPT, _SENDS_RECEIPTS = "hopline.receipt", "hopline.sends_receipts"
_WINDOW_BYTES = 2**21
_MESSAGE_OVERHEAD = 256


def _weight(message: Message) -> int:
    """About the memory that it holds."""
    return len(message.get("bytes") or message.get("text") or "") + _MESSAGE_OVERHEAD


class Receipts:
    """Middleware for a replica. It tells the proxy how much input has been taken in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        taken = 0

        async def counted_receive() -> Message:
            nonlocal taken
            if taken >= _WINDOW_BYTES // 4:
                await send({"type": _RECEIPT, "weight": taken})
                taken = 0
            message = await receive()
            taken += _weight(message)
            return message

        async def marked_send(message: Message) -> None:
            is_accept = message["type"] == "websocket.accept"
            await send({**message, _SENDS_RECEIPTS: True} if is_accept else message)

        if scope["type"] == "websocket":
            await self._app(scope, counted_receive, marked_send)
        else:
            await self._app(scope, receive, send)


class _PacedSocket:
    """Until a replica of ours accepts it, messages pass straight through."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._inbox, self._outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        self._has_room, self._is_dropped = asyncio.Event(), False
        self._under_way = self._unread = 0
        self._writing: asyncio.Task[None] | None = None
        self._protocol: Any = receive.__self__  # type: ignore[attr-defined]  # uvicorn's

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        reading = asyncio.create_task(self._read())
        try:
            await app(scope, self._inbox.get, self._forward)
            if self._writing:
                self._outbox.put_nowait(None)
                await asyncio.wait([self._writing], timeout=limits.LINGER_SECONDS)
        finally:
            reading.cancel()
            if self._writing:
                self._writing.cancel()

    async def _read(self) -> None:
        while True:
            message = await self._receive()
            if not self._is_dropped:
                self._inbox.put_nowait(message)
                self._under_way += _weight(message)
            if message["type"] == "websocket.disconnect":
                return
            while self._writing and self._under_way > _WINDOW_BYTES:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self) -> None:
        try:
            with contextlib.suppress(OSError, RuntimeError):  # the client has gone
                while message := await self._outbox.get():
                    await self._send(message)
                    self._unread -= _weight(message)
        finally:
            self._drop()

    async def _forward(self, message: Message) -> None:
        if message.get(_SENDS_RECEIPTS):
            # The answer to a ping may wait behind input that we do not read yet.
            self._protocol.ping_timeout = None
            limits.end_when_peer_vanishes(self._protocol.transport.get_extra_info("socket"))
            self._writing = asyncio.create_task(self._write())
        if not self._writing:
            await self._send(message)
        elif message["type"] == _RECEIPT:
            self._under_way -= message["weight"]
            self._has_room.set()
        elif not self._is_dropped:
            self._outbox.put_nowait(message)
            self._unread += _weight(message)
            if self._unread > limits.UNREAD_BYTES:
                self._refuse_backlog()

    def _refuse_backlog(self) -> None:
        while not self._outbox.empty():
            self._outbox.get_nowait()
        refusal = unread_output()
        self._outbox.put_nowait(
            {"type": "websocket.send", "text": json.dumps(refusal.as_message())}
        )
        close = {"type": "websocket.close", "code": refusal.code, "reason": refusal.close_reason()}
        self._outbox.put_nowait(close)
        self._drop()

    def _drop(self) -> None:
        """Frees the replica's slot. What the client still sends is read and thrown away."""
        self._is_dropped, self._under_way = True, 0
        self._has_room.set()
        self._inbox.put_nowait({"type": "websocket.disconnect", "code": int(Close.REFUSED)})


class Pacing:
    """Middleware for the proxy. It reads each socket only a little ahead of the receipts."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await _PacedSocket(receive, send).run(self._app, scope)
        else:
            await self._app(scope, receive, send)


def proxy_middlewares() -> list[Middleware]:
    """Ray's proxy calls this as it starts. The last one is the outermost."""
    callback = os.environ.get(CLUSTER_CALLBACK)
    theirs = pkgutil.resolve_name(callback)() if callback else None
    return [*(theirs or ()), Middleware(Pacing)]
