"""A stream on a `hopline serve` server."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from hopline.events import Event
from hopline.program.value import Array
from hopline.runtime.closing import Closing
from hopline.serve import conversation


class Client(Closing):
    """As a local `Stream` of audio, except that `push` does not wait for its output.

    `format` is what goes over the wire: f32, s16, mulaw or alaw. `timeout` is the most seconds to
    wait for any one answer. Over TLS, the server's certificate must be signed by one in `ca_file`,
    or by one of the system's. Raises `hopline.PoolFull` if the server has no room.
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
    ) -> None:
        self._conversation = conversation.Conversation(rate, channels, format)
        self._timeout = timeout
        self._parts: list[Array] = []
        self.events: list[Event] = []
        """Those that have come so far. Empty it as you like."""
        with contextlib.ExitStack() as undo:
            try:
                options = self._conversation.socket_options(url, token, timeout, ca_file)
                self._socket = undo.enter_context(connect(**options))
                self._conversation.begin(self._socket.recv(timeout))
            except conversation.CONNECTION_ERRORS as error:
                raise conversation.connection_error(url, error) from None
            self._closing = undo.pop_all()
        self.delay = self._conversation.delay
        """The most samples that output lags input by, not counting the network."""
        self.parameters = self._conversation.parameters
        """The live ones, each with its first value and its range."""

    def push(self, samples: Any) -> Array:
        """Send samples, any number, and return the output that has come so far."""
        for message in self._conversation.audio_messages(samples):
            self._send(message)
            if self._conversation.has_sent_a_stretch:
                self._catch_up(conversation.STRETCHES_UNDER_WAY)
        return self.take()

    def gap(self, samples: int) -> None:
        """Say that this many samples were lost. Silence keeps their place."""
        self._send(conversation.gap_message(samples))

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter, from the next sample that is pushed. Waits for the server."""
        self._send(conversation.set_message(name, value))
        self._catch_up(0)  # any complaint comes before the answer
        self._conversation.raise_failure()

    def take(self) -> Array:
        """Return the output that has come so far."""
        while not self._conversation.has_ended and self._receive(0):
            pass
        parts, self._parts = self._parts, []
        if not parts:  # output that came before a failure is still given
            self._conversation.raise_failure()
        return self._conversation.joined(parts)

    def flush(self) -> Array:
        """End the signal, and wait for the rest. If that raises, `take` has what did come."""
        self._send(conversation.END)
        while not self._conversation.has_ended:
            self._receive(self._timeout)
        self._conversation.raise_failure()
        return self.take()

    def close(self) -> None:
        self._closing.close()

    def _catch_up(self, most_unanswered: int) -> None:
        self._send(self._conversation.stats_message())
        while not self._conversation.has_ended and self._conversation.unanswered > most_unanswered:
            self._receive(self._timeout)

    def _send(self, message: bytes | str) -> None:
        self._conversation.require_unflushed()
        with contextlib.suppress(ConnectionClosed):  # receiving then finds out why
            self._socket.send(message)

    def _receive(self, seconds: float) -> bool:
        """Takes in one message. False if none came."""
        try:
            item = self._conversation.read(self._socket.recv(seconds))
        except TimeoutError:
            if seconds:
                raise conversation.no_answer(seconds) from None
            return False
        except ConnectionClosed as error:
            self._conversation.lose(error)
            return False
        if isinstance(item, Event):
            self.events.append(item)
        elif item is not None:
            self._parts.append(item)
        return True
