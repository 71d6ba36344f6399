"""How URLs are opened: with a time limit, with TLS verified, and with no secret in any error."""

from __future__ import annotations

import errno
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path

import av

from hopline.errors import HoplineError
from hopline.media import targets

_DEBIAN_AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")
_TS_PACKET_BYTES = 188
_UDP_BACKLOG_BYTES = 64 * 2**20  # UDP cannot slow its sender, so a burst must wait in memory


class Unreachable(HoplineError):
    """A URL that cannot be opened now, but perhaps later."""


@dataclass(frozen=True)
class Network:
    """What the user chose for every URL of a run."""

    timeout: float = targets.DEFAULT_TIMEOUT
    reconnect: bool = False
    ca_file: str | Path | None = None
    """The certificates to trust, in place of the system's."""
    hang_up: threading.Event = field(default_factory=threading.Event, compare=False)
    """Once it is set, nothing more is sent, and no receiver is waited for."""

    def __post_init__(self) -> None:
        if self.ca_file is None:
            return
        try:
            ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise HoplineError(
                f"cannot use ca_file={str(self.ca_file)!r}: {cause}.\nGive a PEM file."
            ) from None

    def tls_options(self) -> dict[str, str]:
        """By default, FFmpeg accepts any certificate."""
        # The FFmpeg in PyAV's Linux wheels looks for authorities only where Red Hat keeps them.
        authorities = self.ca_file or ssl.get_default_verify_paths().cafile
        if not authorities and _DEBIAN_AUTHORITIES.exists():
            authorities = _DEBIAN_AUTHORITIES
        return {"tls_verify": "1"} | ({"ca_file": str(authorities)} if authorities else {})

    def input_options(self, url: str) -> dict[str, str]:
        options = {"protocol_whitelist": targets.NETWORK_PROTOCOLS, "analyzeduration": "1500000"}
        scheme = targets.scheme_of(url)
        if scheme == "udp":
            packets = _UDP_BACKLOG_BYTES // _TS_PACKET_BYTES
            options |= {"fifo_size": str(packets), "overrun_nonfatal": "1"}
        if scheme == "rtsp":
            # UDP does not pass NAT and loses packets. It is left for servers that refuse TCP.
            options["rtsp_flags"] = "prefer_tcp"
        return options | self.tls_options()

    def output_options(self, url: str) -> dict[str, str]:
        options, scheme = {"max_interleave_delta": "1000000"}, targets.scheme_of(url)
        if scheme == "udp":
            options["pkt_size"] = str(7 * _TS_PACKET_BYTES)  # whole packets, in one Ethernet frame
        if scheme == "rtp":
            # Its muxer fails if one track overtakes another, and a file's sound is read ahead.
            options["max_interleave_delta"] = "10000000"
        if scheme in ("rtsp", "rtsps"):
            options["rtsp_transport"] = "tcp"
        return options | self.tls_options()


def problem_of(error: BaseException) -> str:
    """The cause alone. The error's own text holds the whole URL."""
    return getattr(error, "strerror", None) or type(error).__name__


def cannot_open(url: str, error: BaseException, peer: str) -> HoplineError:
    """`peer` is what is at the other end: a sender or a receiver."""
    start, code = f"cannot open {targets.shown(url)}", getattr(error, "errno", None)
    if code == av.error.ErrorType.PROTOCOL_NOT_FOUND.value:  # type: ignore[attr-defined]
        return HoplineError(
            f"{start}: PyAV's FFmpeg was built without this protocol.\nUse udp or tcp."
        )
    if code == errno.EIO and targets.scheme_of(url) in ("rtmps", "rtsps"):
        # FFmpeg has one code for every failure of TLS, and for a name that is not found.
        return Unreachable(
            f"{start}: its certificate is not trusted or is for another name, or the host "
            "cannot be reached with TLS.\nFor a private certificate, pass the ca_file option."
        )
    return Unreachable(f"{start}: {problem_of(error)}.\nStart the {peer}, or pass reconnect=True.")
