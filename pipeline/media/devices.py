"""Microphones and speakers, through PortAudio."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hopline.environment import with_variable
from hopline.errors import HoplineError, suggest
from hopline.graph.spec import MOST_CHANNELS, Spec
from hopline.live.rings import Capture, Playback
from hopline.media import pulse
from hopline.program.value import Array

DEFAULT_BLOCK_SECONDS = 0.005
SOUND_SERVERS = ("pulse", "default", "pipewire")
# An ALSA device that is no sound card offers this many channels or more, whatever is behind it.
_ANY_NUMBER_OF_CHANNELS = 32
# On Windows we prefer it to PortAudio's own default, MME, which adds 90 ms each way.
_WASAPI = "Windows WASAPI"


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
    systems = [each["name"] for each in library.query_hostapis()]
    system = systems.index(_WASAPI) if _WASAPI in systems else library.default.hostapi
    default = library.query_hostapis(system)[f"default_{side}_device"]
    found = (
        [each for each in usable if name in (str(each["index"]), each["name"])]
        or [each for each in usable if not name and each["index"] == default]
        or [each for each in usable if name.lower() in each["name"].lower()]
    )
    # Windows lists a device once for each of its audio systems.
    found = [each for each in found if each["hostapi"] == system] or found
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
        self._with_stream = contextlib.ExitStack()  # what has to last as long as the stream

    def _start(self, channels: int, callback: Any, block_seconds: float) -> None:
        library = portaudio()
        self._info = find(self._wanted, self.side)  # its number may have changed
        opener = library.InputStream if self.side == "input" else library.OutputStream
        block, self.stopped = max(round(block_seconds * self.rate), 1), False

        settings = None
        if library.query_hostapis(self._info["hostapi"])["name"] == _WASAPI:
            # Otherwise it takes only the rate and the channels of the system's mixer.
            settings = library.WasapiSettings(auto_convert=True)
        if sys.platform == "win32":
            # WASAPI needs COM on each thread that opens a stream, and PortAudio starts it on one.
            ctypes.windll.ole32.CoInitializeEx(None, 0)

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
                    extra_settings=settings, callback=guarded, finished_callback=finished,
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
        with_stream = self._with_stream.pop_all()

        def close() -> None:
            with with_stream, contextlib.suppress(portaudio().PortAudioError):
                if stream:
                    stream.stop()
                    stream.close()

        closing = threading.Thread(target=close, name="hopline-device", daemon=True)
        closing.start()
        return closing


def close_all(devices: Sequence[Device], patience: float) -> None:
    until = time.monotonic() + patience
    for closing in [device.release() for device in devices]:
        closing.join(max(until - time.monotonic(), 0))


def _server_source(target: str) -> pulse.Source | None:
    """The sound server's source that a target names, if it names one. Numbers are PortAudio's."""
    kind, _, name = target.partition(":")
    if kind == "monitor":
        return pulse.find_source(pulse.monitor_of(name))
    return pulse.find_source(name) if name and not name.isdigit() else None


class Microphone(Device):
    """Takes all the device's channels, or those that `channel` names, counted from 1."""

    side = "input"

    def __init__(
        self, target: str, rate: int | None = None, channel: int | Sequence[int] | None = None
    ) -> None:
        self._source = source = _server_source(target)
        super().__init__("pulse" if source else target.partition(":")[2], rate)
        if source:
            self.name = source.name
        elif self.name in SOUND_SERVERS:
            source = pulse.find_source()
            if source and source.would_be_remixed:
                self._source, self._wanted = source, "pulse"
        self.is_monitor = self.name.endswith(".monitor")
        if source:
            self.own_channels = min(len(source.positions), self.own_channels)
        # A choice of channels is meant for the microphone beside a monitor.
        if channel is None or self.is_monitor:
            count = self.own_channels if source or self._knows_its_channels() else 2
            channel = range(1, min(count, MOST_CHANNELS) + 1)
        self._taken = self._indices(channel if isinstance(channel, Sequence) else [channel])
        self.spec = Spec.audio(self.rate, len(self._taken))
        # Asked for fewer channels than its source has, a sound server mixes them.
        least = max(int(self._taken.max()) + 1, min(self.own_channels, 2))
        self._opened = self.own_channels if source else least
        self.ring = Capture(self.rate, self.spec.channels)

    def _knows_its_channels(self) -> bool:
        is_alsa = portaudio().query_hostapis(self._info["hostapi"])["name"] == "ALSA"
        return not is_alsa or "(hw:" in self.name or self.own_channels < _ANY_NUMBER_OF_CHANNELS

    def _indices(self, channels: Sequence[int]) -> Array:
        for channel in channels:
            if channel not in range(1, self.own_channels + 1):
                raise HoplineError(
                    f"'{self.name}' has no channel {channel!r}.\n"
                    f"Choose from 1 to {self.own_channels}."
                )
        return np.array([channel - 1 for channel in channels], int)

    def start(self, block_seconds: float) -> None:
        def callback(block: Array, _frames: int, _time: Any, status: Any) -> None:
            self.ring.glitches += status.input_overflow
            self.ring.write(block[:, self._taken])

        with contextlib.ExitStack() as opening:
            if self._source:
                name = self._source.name
                if self._source.would_be_remixed:
                    name = self._with_stream.enter_context(pulse.unmixed(self._source))
                # PortAudio has no other way to choose among the server's sources.
                opening.enter_context(with_variable("PULSE_SOURCE", name))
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
