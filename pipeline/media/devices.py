"""Microphones and speakers, through PortAudio."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from hopline.environment import with_variable
from hopline.errors import HoplineError, suggest
from hopline.graph.spec import Spec
from hopline.live.rings import Capture, Playback
from hopline.media import pulse
from hopline.program.value import Array

DEFAULT_BLOCK_SECONDS = 0.005
# These ALSA devices offer dozens of channels, whatever is behind them.
_SOUND_SERVERS = ("pulse", "default")


def portaudio() -> Any:
    try:
        import sounddevice
    except OSError as error:
        raise HoplineError(
            f"live audio needs PortAudio: {error}.\n"
            "Install it: `apt install libportaudio2`, or `dnf install portaudio`."
        ) from None
    return sounddevice


def rescan() -> None:
    """PortAudio lists devices only when it starts. No stream may be open."""
    portaudio()._terminate()
    portaudio()._initialize()


def find(name: str, side: str) -> dict[str, Any]:
    """By number, by name or by a part of it. No name means the system's default."""
    library, kind = portaudio(), "microphone" if side == "input" else "speaker"
    usable = [each for each in library.query_devices() if each[f"max_{side}_channels"]]
    if not usable:
        raise HoplineError(f"there is no {kind}.\nConnect one, or start the sound server.")
    default = library.default.device[side == "output"]
    found = (
        [each for each in usable if name in (str(each["index"]), each["name"])]
        or [each for each in usable if not name and each["index"] == default]
        or [each for each in usable if name.lower() in each["name"].lower()]
    )
    # Windows lists a device once for each of its audio systems.
    found = [each for each in found if each["hostapi"] == library.default.hostapi] or found
    if not found:
        raise HoplineError(
            f"there is no {kind} '{name}'.\n{suggest(name, (each['name'] for each in usable))}"
        )
    if name and len(found) > 1:
        listed = ", ".join(f"{each['index']} ({each['name']})" for each in found)
        raise HoplineError(f"'{name}' fits several devices: {listed}.\nGive its number.")
    return dict(found[0])


class Device:
    """One direction of a sound device. It can be started again after it was lost."""

    side: str

    def __init__(self, wanted: str, rate: int | None) -> None:
        self._wanted = wanted
        self._info = find(self._wanted, self.side)
        self.name: str = self._info["name"]
        self.rate = rate or round(self._info["default_samplerate"])
        self.own_channels: int = self._info[f"max_{self.side}_channels"]
        self.latency, self.stopped = 0.0, False
        self.error: BaseException | None = None
        """What stopped it, if that was its callback. PortAudio would only print it."""
        self._stream: Any = None

    def _start(self, channels: int, callback: Any, block_seconds: float) -> None:
        library = portaudio()
        self._info = find(self._wanted, self.side)  # its number may have changed
        opener = library.InputStream if self.side == "input" else library.OutputStream
        block, self.stopped = max(round(block_seconds * self.rate), 1), False

        def finished() -> None:
            self.stopped = True

        def guarded(*arguments: Any) -> None:
            try:
                callback(*arguments)
            except BaseException as error:
                self.error = error
                raise library.CallbackAbort from None

        for count in dict.fromkeys([channels, self.own_channels]):  # some open only with all
            try:
                self._stream = opener(
                    self.rate, block, self._info["index"], count, "float32",
                    max(self._info[f"default_low_{self.side}_latency"], 2 * block_seconds),
                    callback=guarded, finished_callback=finished,
                )  # fmt: skip
                self._stream.start()
            except library.PortAudioError as error:
                failure = error
            else:
                self.latency = float(self._stream.latency)
                return
        raise HoplineError(
            f"cannot open '{self.name}' at {self.rate} Hz: {failure.args[0]}.\n"
            "Close the program that holds it, or choose another from `hopline devices`."
        )

    def release(self) -> threading.Thread:
        """Closes it on another thread, since a device that has gone may never answer."""
        stream, self._stream = self._stream, None

        def close() -> None:
            if stream:
                with contextlib.suppress(portaudio().PortAudioError):
                    stream.stop()
                    stream.close()

        closing = threading.Thread(target=close, name="hopline-device", daemon=True)
        closing.start()
        return closing


def close_all(devices: Sequence[Device], patience: float) -> None:
    until = time.monotonic() + patience
    for closing in [device.release() for device in devices]:
        closing.join(max(until - time.monotonic(), 0))


def _server_source(target: str) -> str | None:
    """The sound server's source that a target names, if it names one. Numbers are PortAudio's."""
    kind, _, name = target.partition(":")
    if kind == "monitor":
        return pulse.monitor_of(name)
    return name if name and not name.isdigit() and pulse.source_channels(name) else None


class Microphone(Device):
    """Takes one channel if `channel` (from 1) names it, or else the device's first two."""

    side = "input"

    def __init__(self, target: str, rate: int | None = None, channel: int | None = None) -> None:
        self._source = source = _server_source(target)
        super().__init__("pulse" if source else target.partition(":")[2], rate)
        source_channels = pulse.source_channels(source) if self.name in _SOUND_SERVERS else None
        self.name = source or self.name
        self.is_monitor = self.name.endswith(".monitor")
        if self.is_monitor:
            channel = None  # the choice is meant for the microphone beside it
        self.own_channels = min(source_channels or self.own_channels, self.own_channels)
        if channel is not None and not 1 <= channel <= self.own_channels:
            raise HoplineError(
                f"'{self.name}' has no channel {channel}.\nChoose from 1 to {self.own_channels}."
            )
        count = min(self.own_channels, 2)
        self._taken = slice(0, count) if channel is None else slice(channel - 1, channel)
        # Asked for fewer channels than its source has, a sound server mixes them.
        self._opened = self.own_channels if source_channels else max(channel or 0, count)
        self.spec = Spec.audio(self.rate, self._taken.stop - self._taken.start)
        self.ring = Capture(self.rate, self.spec.channels)

    def start(self, block_seconds: float) -> None:
        def callback(block: Array, _frames: int, _time: Any, status: Any) -> None:
            self.ring.glitches += status.input_overflow
            self.ring.write(block[:, self._taken])

        with contextlib.ExitStack() as opening:
            if self._source:  # PortAudio has no other way to choose among the server's sources
                opening.enter_context(with_variable("PULSE_SOURCE", self._source))
            self._start(self._opened, callback, block_seconds)


class Loudspeaker(Device):
    """Mono plays on both of the first two channels."""

    side = "output"

    def __init__(self, target: str, channels: int, rate: int | None = None) -> None:
        super().__init__(target.partition(":")[2], rate)
        self.ring = Playback(self.rate, min(max(channels, 2), self.own_channels))

    def start(self, block_seconds: float) -> None:
        used = self.ring.channels

        def callback(block: Array, _frames: int, _time: Any, status: Any) -> None:
            self.ring.glitches += status.output_underflow
            if block.shape[1] > used:
                block[:, used:] = 0
            self.ring.read(block[:, :used])

        self._start(used, callback, block_seconds)

    @property
    def may_be_heard_by_a_microphone(self) -> bool:
        private = ("headphone", "headset", "earbud", "airpods", "blackhole", "cable")
        return not any(word in self.name.lower() for word in private)
