"""Packets from a URL, read so that Ctrl-C never has to wait for the sender."""

from __future__ import annotations

import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import av

from hopline.media.containers import open_container
from hopline.media.network import Network, Unreachable, cannot_open

log = logging.getLogger("hopline")
Result = TypeVar("Result")
_RETRY_SECONDS = 0.3


def interruptibly(call: Callable[[], Result]) -> Result:
    """Python notices Ctrl-C only between calls, so the main thread has another make a long one.

    After an interrupt, that call goes on in the background.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="hopline-input", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, Ctrl-C does not end a wait that has no limit
    return outcome.result()


class Receiver:
    """The connection to a network stream that is being read."""

    def __init__(self, url: str, network: Network) -> None:
        self._url, self._network = url, network
        self._container: Any = None
        self._reading = threading.Lock()

    def connect(self, stop: threading.Event) -> Any:
        """Returns the container. With `reconnect`, it tries until `stop` is set."""
        av.logging.set_level(None)  # FFmpeg's log quotes URLs, and other libraries switch it on
        told = self._container is not None  # whoever lost a connection has said so
        while True:
            try:
                self._container = interruptibly(self._open)
            except (av.FFmpegError, OSError) as error:
                failure = cannot_open(self._url, error, "sender")
            else:
                return self._container
            may_wait = self._network.reconnect and isinstance(failure, Unreachable)
            if not may_wait or stop.wait(_RETRY_SECONDS):
                raise failure
            if not told:
                log.info("%s Waiting for it.", str(failure).splitlines()[0])
                told = True

    def _open(self) -> Any:
        options, timeout = self._network.input_options(self._url), self._network.timeout
        began = time.monotonic()
        try:
            return open_container(self._url, options=options, timeout=timeout)
        except (av.FFmpegError, OSError):
            if time.monotonic() - began >= timeout:
                raise self._timed_out() from None
            raise

    def _timed_out(self) -> TimeoutError:
        """Each protocol reports a timeout as another error, or as an end. So the clock decides."""
        return TimeoutError(errno.ETIMEDOUT, f"nothing came for {self._network.timeout:g} s")

    def packets(self) -> Iterator[Any]:
        """Those of the present connection."""
        demuxed, longest_wait = self._container.demux(), 0.0

        def read() -> Any:
            nonlocal longest_wait
            began = time.monotonic()
            try:
                with self._reading:
                    return next(demuxed, None)
            finally:
                longest_wait = max(longest_wait, time.monotonic() - began)

        try:
            while (packet := interruptibly(read)) is not None:
                yield packet
        except (av.FFmpegError, OSError) as error:
            # As at a proper end, an empty packet brings out the frames that a decoder still holds.
            for stream in self._container.streams:
                empty = av.Packet()
                empty.stream = stream
                yield empty
            if isinstance(error, av.error.ExitError) or longest_wait >= self._network.timeout:
                raise self._timed_out() from None
            raise
        if longest_wait >= self._network.timeout:
            raise self._timed_out()

    def close(self) -> None:
        """Closing under a read would crash. Such a connection closes once it is garbage."""
        if not self._reading.locked():
            self._container.close()
