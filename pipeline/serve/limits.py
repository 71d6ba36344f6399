"""What one client may use."""

from __future__ import annotations

import socket
import sys

MESSAGE_BYTES, TEXT_BYTES = 4 * 2**20, 4096
UNREAD_BYTES = 32 * 2**20
WAITING_SECONDS = 2  # of input. Past it the socket is not read, which slows the sender
SPARE_CONNECTIONS = 800  # beyond the slots: for pages, probes, and streams that are being refused
WAITING_STREAMS = 64  # beyond the slots: those that wait for their form to be compiled
REQUEST_SECONDS = 10  # for a connection to send a whole request
LINGER_SECONDS = 120  # for a client that has lost its slot to read what is left
GAP_SECONDS = 60
# Each second that passes, and each second of audio, pays for this many messages.
MESSAGES_A_SECOND, MESSAGE_BURST, TEXT_WEIGHT = 500, 20_000, 5
RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
CHANNELS = 8
LARGEST_SHOWN = (1280, 720)
# Cameras give 16:9 or 4:3, and a phone may be upright. The first size is compiled at the start.
_WIDE = [(height * x // y, height) for x, y in ((16, 9), (4, 3)) for height in (180, 360, 540, 720)]
SIZES = (*_WIDE, (320, 240), (640, 480), *((height, width) for width, height in _WIDE))
SOLVER_STEPS = 4  # the most that a client may ask of a solver whose steps cannot be lowered
NICENESS = 10  # of the processes that compile and run files, so that streams go first
# A file from the studio. It travels in pieces, each of which has so many seconds to arrive.
PIECE_BYTES, PIECE_SECONDS = 2**20, 30
PIECES_A_SECOND, PIECES_BESIDE_STREAMS = 64, 8
WAITING_FILES = 8
FILE_HOURS, FILE_RATE, FILE_FRAME = 2, 192_000, (4096, 2160)
WORK_MINUTES, RESULT_BYTES = 60, 2**32
FRAME_RATE = 30
_VANISHED_SECONDS = 60


def end_when_peer_vanishes(connection: socket.socket) -> None:
    """On Linux, a ping that TCP cannot deliver ends the connection."""
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _VANISHED_SECONDS * 1000)
