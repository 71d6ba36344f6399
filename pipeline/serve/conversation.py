"""A client's side of the server's protocol, without a socket, so that both clients share it."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

import numpy as np
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException

from hopline.engine.samples import as_channels_first
from hopline.errors import HoplineError, PoolFull, RunError
from hopline.events import Event
from hopline.media.targets import shown_url
from hopline.program.value import Array
from hopline.serve import wire

CONNECTION_ERRORS = (OSError, ValueError, WebSocketException)
END = json.dumps({"type": "end"})
# A long push could leave more output unread than the server allows. After each stretch of input we
# ask for stats, whose answer comes behind the output so far, and keep only a few under way.
STRETCHES_UNDER_WAY, _STRETCH_BYTES = 3, 2**20
_MESSAGE_SAMPLES = 2**16
_SCHEMES = {"http": "ws", "ws": "ws", "https": "wss", "wss": "wss"}
_URL = re.compile(r"\w+://\S+")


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


def connection_error(url: str, error: Exception) -> HoplineError:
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


def gap_message(samples: int) -> str:
    return json.dumps({"type": "gap", "samples": int(samples)})


def set_message(name: str, value: float | str) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    return json.dumps({"type": "set", "name": name, "value": value})


def no_answer(seconds: float) -> RunError:
    return RunError(f"the server gave no answer for {seconds:g} s.")


class Conversation:
    """Makes one stream's messages, reads the server's, and knows what is still unanswered."""

    def __init__(self, rate: int, channels: int, wire_format: str) -> None:
        self._rate, self._channels, self._format = rate, channels, wire_format
        self._is_flat, self._stretch_bytes = False, 0
        self._failure: HoplineError | None = None
        self.has_ended = False
        self.unanswered = 0
        """How many requests for stats are under way."""

    def socket_options(
        self, url: str, token: str | None, timeout: float, ca_file: str | Path | None
    ) -> dict[str, Any]:
        """The arguments of either `connect` of websockets. Over TLS, it reads certificates."""
        if token and not token.isprintable():  # the library's own error would quote it
            raise HoplineError("the token holds a line break or the like.\nPass token.strip().")
        query = {"rate": self._rate, "channels": self._channels, "format": self._format}
        address = _socket_url(url, query)
        is_secure = address.startswith("wss:")
        if ca_file and not is_secure:
            raise HoplineError(f"{shown_url(url)} has no TLS for ca_file.\nUse https://.")
        return {
            "uri": address,
            "ssl": _tls_context(ca_file) if is_secure else None,
            "additional_headers": {"Authorization": f"Bearer {token}"} if token else {},
            "compression": None,
            "max_size": None,
            "max_queue": None,
            "ping_timeout": None,
            "open_timeout": timeout,
        }

    def begin(self, first_message: str | bytes) -> None:
        ready = json.loads(first_message)
        if ready["type"] != "ready":
            is_full = ready["reason"] in ("full", "draining", "busy")
            raise (PoolFull if is_full else HoplineError)(ready["message"])
        self.delay: int = ready["delay"]
        self.parameters: dict[str, dict[str, Any]] = ready["parameters"]
        self._channels_out: int = (ready["output"] or ready)["channels"]

    def audio_messages(self, samples: Any) -> Iterator[bytes]:
        self._is_flat, array = np.ndim(samples) == 1, as_channels_first(samples, self._channels)
        for start in range(0, array.shape[1], _MESSAGE_SAMPLES):
            message = wire.bytes_from(array[:, start : start + _MESSAGE_SAMPLES], self._format)
            self._stretch_bytes += len(message)
            yield message

    @property
    def has_sent_a_stretch(self) -> bool:
        return self._stretch_bytes >= _STRETCH_BYTES

    def stats_message(self) -> str:
        self._stretch_bytes, self.unanswered = 0, self.unanswered + 1
        return json.dumps({"type": "stats"})

    def read(self, data: str | bytes) -> Array | Event | None:
        """What a message holds for the caller, if anything. Samples are (channels, n)."""
        if isinstance(data, bytes):
            return wire.samples_from(data, self._format, self._channels_out)
        message = json.loads(data)
        if message["type"] == "event":
            return wire.event_from(message["event"])
        if message["type"] == "stats":
            self.unanswered -= 1
        elif message["type"] == "error":
            self.has_ended = message["reason"] != "bad_message"
            self._failure = (RunError if self.has_ended else HoplineError)(message["message"])
        self.has_ended |= message["type"] == "end"
        return None

    def joined(self, parts: list[Array]) -> Array:
        """After flat input, a single channel is flat too."""
        whole = np.concatenate([np.zeros((self._channels_out, 0), np.float32), *parts], 1)
        return whole[0] if self._is_flat and len(whole) == 1 else whole

    def lose(self, error: Exception) -> None:
        self.has_ended, self._failure = True, RunError(f"the connection was lost: {error}.")

    def raise_failure(self) -> None:
        """A complaint about one message is raised once, and the stream's failure every time."""
        if failure := self._failure:
            self._failure = failure if isinstance(failure, RunError) else None
            raise failure

    def require_unflushed(self) -> None:
        if self.has_ended and not self._failure:
            raise HoplineError("this stream is flushed.\nOpen another for a new signal.")
