"""Small servers on the loopback interface, for Hopline to connect to."""

import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(handle):
    """Calls `handle` with each connection, on a thread of its own. Yields the port."""

    def attend(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=attend, args=server.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield server.getsockname()[1]
        finally:
            server.shutdown(socket.SHUT_RDWR)


@contextmanager
def mute_server():
    """It reads nothing and says nothing. Yields the port, and an event for its first caller."""
    called, over = threading.Event(), threading.Event()
    with serving(lambda _: called.set() or over.wait()) as port:
        try:
            yield port, called
        finally:
            over.set()


def rtsp_camera(transport):
    """An RTSP server of mu-law sound, whose packets arrive only over `transport`.

    With "tcp" it agrees to UDP too, as a server does for a client behind NAT.
    """
    description = "v=0\r\ns=camera\r\nt=0 0\r\nm=audio 0 RTP/AVP 0\r\na=control:sound\r\n"

    def handle(connection):
        lines, udp_port = connection.makefile(newline="\r\n"), None
        while request := "".join(iter(lambda: lines.readline().removeprefix("\r\n"), "")):
            status, headers, body = "200 OK", ["Session: 1"], ""
            if request.startswith("DESCRIBE"):
                headers, body = [f"Content-Length: {len(description)}"], description
            elif asked := re.search(r"Transport: .*?(client_port=(\d+).*)?\r", request):
                udp_port = asked[2]
                headers.append(asked[0].strip())
                status = status if udp_port or transport == "tcp" else "461 Unsupported Transport"
            sequence = re.search(r"CSeq: \d+", request)[0]
            connection.sendall(
                "\r\n".join([f"RTSP/1.0 {status}", sequence, *headers, "", body]).encode()
            )
            if request.startswith("PLAY") and bool(udp_port) == (transport == "udp"):
                play(connection, udp_port)

    def play(connection, udp_port):
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            for number in range(150):
                packet = struct.pack(">BBHII", 0x80, 0, number, 160 * number, 1) + bytes(range(160))
                if udp_port:
                    udp.sendto(packet, ("127.0.0.1", int(udp_port)))
                else:
                    connection.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
                time.sleep(0.02)

    return serving(handle)
