"""The process behind a `Sender`. It runs as a script, and imports nothing of Hopline.

Each request on standard input names a method of `Connection`. Each reply on standard output is
None, or an error's number and text.
"""

from __future__ import annotations

import errno
import faulthandler
import io
import pickle
import sys
from fractions import Fraction
from typing import Any

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal


class Connection:
    """The sending process's connection to a receiver."""

    def connect(
        self,
        url: str,
        form: str,
        options: dict[str, str],
        tags: dict[str, str],
        tracks: list[dict[str, Any]],
    ) -> None:
        self._container: Any = av.open(url, "w", form, container_options=options)
        self._container.metadata.update(_as_utf8(tags))
        for track in tracks:
            stream = self._add_track(track)
            stream.metadata.update(_as_utf8(track["tags"]))
            stream.disposition = av.stream.Disposition(track["disposition"])
        self._container.start_encoding()

    def _add_track(self, track: dict[str, Any]) -> Any:
        """One that is made from a template takes packets as they are, and can be given a header."""
        settings, templates = track["settings"], av.open(io.BytesIO(), "w", "matroska")
        try:
            template: Any = templates.add_stream(track["codec"])
        except av.codec.codec.UnknownCodecError:  # DTS has no encoder here, and needs no header
            return self._container.add_mux_stream(track["codec"], settings.get("sample_rate"))
        stream = self._container.add_stream_from_template(template, opaque=True)
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if rate := track.get("frame_rate"):
            stream.codec_context.framerate = Fraction(*rate)
        return stream

    def send(
        self, track: int, content: bytes, times: Any, is_keyframe: bool, side_data: dict[Any, bytes]
    ) -> None:
        packet = av.Packet(content)
        packet.stream, packet.is_keyframe = self._container.streams[track], is_keyframe
        packet.pts, packet.dts, packet.duration, tick = times
        packet.time_base = Fraction(*tick)
        for kind, value in side_data.items():
            number = packet_sidedata_type_from_literal(kind)
            entry = PacketSideData(number, len(value))  # type: ignore[call-arg]
            entry.update(value)
            packet.set_sidedata(entry)
        self._container.mux(packet)

    def close(self) -> None:
        self._container.close()


def _as_utf8(tags: dict[str, str]) -> dict[str, str]:
    return {name: text.encode(errors="replace").decode() for name, text in tags.items()}


def main(timeout: float) -> None:
    connection, reply = Connection(), None
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        method, *arguments = pickle.load(sys.stdin.buffer)
        # A run that is killed cannot end this process. This timer can, and needs no GIL.
        faulthandler.dump_traceback_later(timeout + 1, exit=True)
        try:
            getattr(connection, method)(*arguments)
        except (av.FFmpegError, OSError) as error:
            reply = (error.errno, error.strerror)
        except ValueError as error:
            reply = (errno.EINVAL, str(error))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(float(sys.argv[1]))
