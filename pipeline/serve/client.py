"""A stream on a `hopline serve` server."""

from __future__ import annotations

import contextlib
import json
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import connect

from hopline.engine.samples import as_channels_first
from hopline.errors import HoplineError, PoolFull, RunError
from hopline.events import Event, Word
from hopline.media.targets import shown_url
from hopline.program.value import Array
from hopline.runtime.closing import Closing
from hopline.serve import wire

_MESSAGE_SAMPLES = 2**16
_SCHEMES = {"http": "ws", "ws": "ws", "https": "wss", "wss": "wss"}
_URL = re.compile(r"\w+://\S+")
# While the socket waits to send, it reads nothing, so a long push could leave more output unread
# than the server allows. After each stretch of input we ask for stats, whose answer comes behind
# the output so far, and we keep only a few stretches under way.
_STRETCH_BYTES, _STRETCHES_UNDER_WAY = 2**20, 3


def _socket_url(url: str, query: Mapping[str, Any]) -> str:
    """The URL's own query, such as a token, is kept."""
    parts = urlsplit(url if "://" in url else f"ws://{url}")
    if parts.scheme not in _SCHEMES:  # a mistyped https must not send the token in the clear
        raise ValueError("its scheme is not http, https, ws or wss")
    path = parts.path.rstrip("/").removesuffix("/v1/stream") + "/v1/stream"
    both = urlencode(dict(parse_qsl(parts.query)) | dict(query))
    return urlunsplit((_SCHEMES[parts.scheme], parts.netloc, path, both, ""))


def _tls_context(ca_file: str | Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise HoplineError(f"cannot use ca_file {ca_file}: {cause}.\nGive a PEM file.") from None


def _connection_error(url: str, error: Exception) -> HoplineError:
    """The texts of some errors quote a whole URL, with any password or token in it."""
    start = f"cannot connect to {shown_url(url)}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return HoplineError(
            f"{start}: its certificate is not trusted ({error.verify_message}).\n"
            "For a private certificate, pass ca_file=."
        )
    if isinstance(error, InvalidStatus):
        status, body = error.response.status_code, error.response.body.decode(errors="replace")
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return PoolFull(f"{start}: it takes no more connections now.\nTry later.")
        # Other servers' pages repeat the path that was asked for. Ours never hold a slash.
        return HoplineError(f"{start}: HTTP {status}.\n{'Check the URL.' if '/' in body else body}")
    if isinstance(error, InvalidURI | ValueError):
        return HoplineError(f"{start}: this is no URL of a server.\nWrite it as http://HOST:PORT.")
    cause = _URL.sub(lambda found: shown_url(found[0]), str(error))
    return HoplineError(f"{start}: {cause}.\nStart it with `hopline serve`.")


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
        if token and not token.isprintable():  # the library's own error would quote it
            raise HoplineError("the token holds a line break or the like.\nPass token.strip().")
        self._channels, self._format, self._timeout = channels, format, timeout
        self._parts: list[Array] = []
        self._flat, self._has_ended, self._closing = False, False, contextlib.ExitStack()
        self._failure: HoplineError | None = None
        self.events: list[Event] = []
        """Those that have come so far. Empty it as you like."""
        self._stretch_bytes = self._unanswered = 0
        try:
            address = _socket_url(url, {"rate": rate, "channels": channels, "format": format})
            is_secure = address.startswith("wss:")
            if ca_file and not is_secure:
                raise HoplineError(f"{shown_url(url)} has no TLS for ca_file.\nUse https://.")
            self._socket = self._closing.enter_context(
                connect(
                    address, ssl=_tls_context(ca_file) if is_secure else None,
                    additional_headers={"Authorization": f"Bearer {token}"} if token else {},
                    compression=None, max_size=None, max_queue=None, ping_timeout=None,
                    open_timeout=timeout,
                )
            )  # fmt: skip
            ready = json.loads(self._socket.recv(timeout))
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            raise _connection_error(url, error) from None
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
            message = wire.bytes_from(array[:, start : start + _MESSAGE_SAMPLES], self._format)
            self._send(message)
            self._stretch_bytes += len(message)
            if self._stretch_bytes >= _STRETCH_BYTES:
                self._catch_up(_STRETCHES_UNDER_WAY)
        return self.take()

    def gap(self, samples: int) -> None:
        """Say that this many samples were lost. Silence keeps their place."""
        self._send(json.dumps({"type": "gap", "samples": int(samples)}))

    def set(self, name: str, value: float | str) -> None:
        """Move a live parameter, from the next sample that is pushed. Waits for the server."""
        value = value.item() if isinstance(value, np.generic) else value
        self._send(json.dumps({"type": "set", "name": name, "value": value}))
        self._catch_up(0)  # any complaint comes before the answer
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

    def _catch_up(self, most_unanswered: int) -> None:
        self._send(json.dumps({"type": "stats"}))
        self._stretch_bytes, self._unanswered = 0, self._unanswered + 1
        while not self._has_ended and self._unanswered > most_unanswered:
            self._receive(self._timeout)

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = failure if isinstance(failure, RunError) else None
            raise failure

    def _send(self, message: bytes | str) -> None:
        if self._has_ended and not self._failure:
            raise HoplineError("this stream is flushed.\nOpen another for a new signal.")
        with contextlib.suppress(ConnectionClosed):  # receiving then finds out why
            self._socket.send(message)

    def _receive(self, seconds: float) -> bool:
        """Takes in one message. False if none came."""
        try:
            data = self._socket.recv(seconds)
        except TimeoutError:
            if seconds:
                raise RunError(f"the server gave no answer for {seconds:g} s.") from None
            return False
        except ConnectionClosed as error:
            self._has_ended, self._failure = True, RunError(f"the connection was lost: {error}.")
            return False
        if isinstance(data, bytes):
            self._parts.append(wire.samples_from(data, self._format, self._channels_out))
            return True
        message = json.loads(data)
        if message["type"] == "event":
            fields = message["event"]
            if "words" in fields:
                fields["words"] = tuple(Word(**word) for word in fields["words"])
            self.events.append(Event(**fields))
        elif message["type"] == "stats":
            self._unanswered -= 1
        elif message["type"] == "error":
            self._has_ended = message["reason"] != "bad_message"
            self._failure = (RunError if self._has_ended else HoplineError)(message["message"])
        self._has_ended |= message["type"] == "end"
        return True
