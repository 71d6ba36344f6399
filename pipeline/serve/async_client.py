"""A stream on a `hopline serve` server, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from hopline.engine.async_opening import AsyncOpening, require_unopened
from hopline.engine.outbox import EVENT_SECONDS, MAX_UNREAD_SECONDS, Outbox
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.serve import conversation

_CLOSE_SECONDS = 1  # that the server has to agree. A cancelled task should not wait long


class AsyncClient(AsyncOpening):
    """`Client` with the methods of an `AsyncStream`. `async for` gives samples and events.

    `push` returns once its samples are sent. It waits while more than `max_unread` seconds of
    output have not been read, and while the server is a few megabytes behind.
    """

    def __init__(
        self,
        url: str,
        rate: int,
        channels: int = 1,
        *,
        format: str = "f32",
        token: str | None = None,
        timeout: float = 120,
        ca_file: str | Path | None = None,
        max_unread: float = MAX_UNREAD_SECONDS,
    ) -> None:
        self._url, self._rate, self._timeout = url, rate, timeout
        self._conversation = conversation.Conversation(rate, channels, format)
        self._socket_options = functools.partial(
            self._conversation.socket_options, url, token, timeout, ca_file
        )
        self._outbox, self._turn = Outbox(max_unread), asyncio.Lock()
        self._socket: ClientConnection | None = None
        self._receiving: asyncio.Task[None] | None = None
        self._messages_received, self._is_closed = 0, False

    async def _open(self) -> None:
        require_unopened(self._socket)
        try:
            options = await asyncio.to_thread(self._socket_options)
            self._socket = await connect(**options, close_timeout=_CLOSE_SECONDS)
            async with asyncio.timeout(self._timeout):
                self._conversation.begin(await self._socket.recv())
        except BaseException as error:
            await self.close()
            if isinstance(error, conversation.CONNECTION_ERRORS):
                raise conversation.connection_error(self._url, error) from None
            raise
        self.delay = self._conversation.delay
        """The most samples that output lags input by, not counting the network."""
        self.parameters = self._conversation.parameters
        """The live ones, each with its first value and its range."""
        self._receiving = asyncio.create_task(self._receive(self._socket))

    async def _receive(self, socket: ClientConnection) -> None:
        """It never waits for the reader, since the server drops a client that does not read."""
        try:
            while not self._conversation.has_ended:
                item = self._conversation.read(await socket.recv())
                if isinstance(item, Event):
                    self._outbox.put(item, EVENT_SECONDS)
                elif item is not None:
                    self._outbox.put(self._conversation.joined([item]), item.shape[1] / self._rate)
                self._messages_received += 1
                self._outbox.notify()
        except Exception as error:  # or its reader would wait for ever
            self._conversation.lose(error)
        try:
            self._conversation.raise_failure()
        except HoplineError as failure:
            self._outbox.end(failure)
        self._outbox.end()

    async def push(self, samples: Any) -> None:
        """Send samples, any number. If it is cancelled, only a part of them may have been sent."""
        await self._outbox.room()
        async with self._turn:
            for message in self._conversation.audio_messages(samples):
                await self._send(message)
                if self._conversation.has_sent_a_stretch:
                    await self._catch_up(conversation.STRETCHES_UNDER_WAY)
        await asyncio.sleep(0)  # a send seldom has to wait, and other tasks need their turn

    async def gap(self, samples: int) -> None:
        """Say that this many samples were lost. Silence keeps their place."""
        await self._outbox.room()
        async with self._turn:
            await self._send(conversation.gap_message(samples))

    async def set(self, name: str, value: float | str) -> None:
        """Move a live parameter, from the next sample that is pushed. Waits for the server."""
        async with self._turn:
            await self._send(conversation.set_message(name, value))
            await self._catch_up(0)  # any complaint comes before the answer
            self._conversation.raise_failure()

    async def flush(self) -> None:
        """End the signal, and wait until the rest has come. The reader's loop ends after it."""
        async with self._turn:
            await self._send(conversation.END)
            await self._server_reaches(lambda: self._outbox.has_ended)

    def take(self) -> list[Any]:
        """All that `async for` could give without waiting."""
        return self._outbox.take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._require_opened()
        return await self._outbox.get()

    async def close(self) -> None:
        """Free its slot on the server. Output that was not read is dropped."""
        self._is_closed = True
        self._outbox.discard()
        if self._receiving:
            self._receiving.cancel()
        if self._socket:
            try:
                await self._socket.close()
            finally:
                self._socket.transport.abort()  # in case this task is cancelled again meanwhile
        if self._receiving:
            await asyncio.wait([self._receiving])

    def _require_opened(self) -> ClientConnection:
        if not self._socket:
            raise HoplineError("this client is not open yet.\nUse it in `async with`, or await it.")
        return self._socket

    def _require_usable(self) -> None:
        if self._outbox.failure:
            raise self._outbox.failure
        if self._is_closed:
            raise HoplineError("this stream is closed.\nOpen another for a new signal.")

    async def _in_time(self, work: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await work
        except TimeoutError:
            self._outbox.end(conversation.no_answer(self._timeout))
        self._require_usable()

    async def _send(self, message: bytes | str) -> None:
        socket = self._require_opened()
        self._require_usable()
        self._conversation.require_unflushed()
        with contextlib.suppress(ConnectionClosed):  # receiving then finds out why
            await self._in_time(socket.send(message))

    async def _catch_up(self, most_unanswered: int) -> None:
        await self._send(self._conversation.stats_message())
        await self._server_reaches(lambda: self._conversation.unanswered <= most_unanswered)

    async def _server_reaches(self, condition: Callable[[], bool]) -> None:
        """The timeout starts again with each message."""
        while not (condition() or self._outbox.has_ended):
            await self._in_time(self._next_message())
        self._require_usable()

    async def _next_message(self) -> None:
        before = self._messages_received
        await self._outbox.until(lambda: self._messages_received > before)
