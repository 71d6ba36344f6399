"""A stream on a `hopline serve` server."""

from __future__ import annotations

import contextlib
import json
from typing import Any
from urllib.parse import urlencode

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from hopline.errors import HoplineError, PoolFull, RunError
from hopline.events import Event
from hopline.program.value import Array
from hopline.runtime.closing import Closing
from hopline.runtime.samples import as_channels_first
from hopline.tools.serving import wire

_MESSAGE_SAMPLES = 2**16


def _socket_url(url: str) -> str:
    scheme, _, rest = url.rpartition("://")
    secure = "s" * (scheme.lower() in ("https", "wss"))
    return f"ws{secure}://{rest.rstrip('/').removesuffix('/v1/stream')}/v1/stream"


class Client(Closing):
    """As a local `Stream` of audio, except that `push` does not wait for its output.

    `format` is what goes over the wire: f32, s16, mulaw or alaw. `timeout` is the most seconds to
    wait for any one answer. Raises `hopline.PoolFull` if the server has no room.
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
    ) -> None:
        self._channels, self._format, self._timeout = channels, format, timeout
        self._parts: list[Array] = []
        self._flat, self._has_ended, self._closing = False, False, contextlib.ExitStack()
        self._failure: HoplineError | None = None
        self.events: list[Event] = []
        """Those that have come so far. Empty it as you like."""
        query = urlencode({"rate": rate, "channels": channels, "format": format})
        try:
            self._socket = self._closing.enter_context(
                connect(
                    f"{_socket_url(url)}?{query}",
                    additional_headers={"Authorization": f"Bearer {token}"} if token else {},
                    compression=None, max_size=None, max_queue=None, ping_timeout=None,
                    open_timeout=timeout,
                )
            )  # fmt: skip
            ready = json.loads(self._socket.recv(timeout))
        except (OSError, WebSocketException) as error:
            self.close()
            said = error.response.body.decode() if isinstance(error, InvalidStatus) else ""
            raise HoplineError(
                f"cannot connect to {url}: {error}.\n{said or 'Start it with `hopline serve`.'}"
            ) from None
        if ready["type"] != "ready":
            self.close()
            is_full = ready["reason"] in ("full", "draining", "busy")
            raise (PoolFull if is_full else HoplineError)(ready["message"])
        self.delay: int = ready["delay"]
        """The most samples that output lags input by, not counting the network."""
        self.parameters: dict[str, dict[str, Any]] = ready["parameters"]
        """The live ones, each with its first value and its range."""
        self._channels_out: int = (ready["output"] or ready)["channels"]

    def push(self, samples: Any) -> Array:
        """Send samples, any number, and return the output that has come so far."""
        self._flat, array = np.ndim(samples) == 1, as_channels_first(samples, self._channels)
        for start in range(0, array.shape[1], _MESSAGE_SAMPLES):
            self._send(wire.bytes_from(array[:, start : start + _MESSAGE_SAMPLES], self._format))
        return self.take()

    def gap(self, samples: int) -> None:
        """Say that this many samples were lost. Silence keeps their place."""
        self._send(json.dumps({"type": "gap", "samples": int(samples)}))

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter, from the next sample that is pushed. Waits for the server."""
        value = value.item() if isinstance(value, np.generic) else value
        self._send(json.dumps({"type": "set", "name": name, "value": value}))
        self._send(json.dumps({"type": "stats"}))  # its answer comes after any complaint
        while not self._has_ended and self._receive(self._timeout) != "stats":
            pass
        self._raise_failure()

    def take(self) -> Array:
        """Return the output that has come so far."""
        while not self._has_ended and self._receive(0):
            pass
        parts, self._parts = self._parts, []
        if not parts:  # output that came before a failure is still given
            self._raise_failure()
        ready = np.concatenate([np.zeros((self._channels_out, 0), np.float32), *parts], 1)
        return ready[0] if self._flat and len(ready) == 1 else ready

    def flush(self) -> Array:
        """End the signal, and wait for the rest. If that raises, `take` has what did come."""
        self._send(json.dumps({"type": "end"}))
        while not self._has_ended:
            self._receive(self._timeout)
        self._raise_failure()
        return self.take()

    def close(self) -> None:
        self._closing.close()

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = failure if isinstance(failure, RunError) else None
            raise failure

    def _send(self, message: bytes | str) -> None:
        if self._has_ended and not self._failure:
            raise HoplineError("this stream is flushed.\nOpen another for a new signal.")
        with contextlib.suppress(ConnectionClosed):  # receiving then finds out why
            self._socket.send(message)

    def _receive(self, seconds: float) -> str | None:
        """Takes in one message, and returns its type."""
        try:
            data = self._socket.recv(seconds)
        except TimeoutError:
            if seconds:
                raise RunError(f"the server gave no answer for {seconds:g} s.") from None
            return None
        except ConnectionClosed as error:
            self._has_ended, self._failure = True, RunError(f"the connection was lost: {error}.")
            return None
        if isinstance(data, bytes):
            self._parts.append(wire.samples_from(data, self._format, self._channels_out))
            return "audio"
        message = json.loads(data)
        if message["type"] == "event":
            self.events.append(Event(**message["event"]))
        elif message["type"] == "error":
            self._has_ended = message["reason"] != "bad_message"
            self._failure = (RunError if self._has_ended else HoplineError)(message["message"])
        self._has_ended |= message["type"] == "end"
        return str(message["type"])
