"""The microphones and the speaker of a live run: starting them, watching them, reconnecting."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Iterable
from contextlib import ExitStack

from hopline.engine.failures import cause_of
from hopline.errors import HoplineError, HoplineWarning, RunError
from hopline.graph.spec import Spec
from hopline.media import devices
from hopline.media.virtual_mic import virtual_microphone
from hopline.run.live_options import LiveOptions

log = logging.getLogger("hopline")
_SETTLE_SECONDS = 0.6  # for the devices to find their pace, and show their jitter
_SILENT_DEVICE_SECONDS, _FIRST_CALL_SECONDS = 2.0, 5.0
_CLOSE_SECONDS, _LAST_CLOSE_SECONDS = 1.0, 0.4  # for devices to close: to reconnect, and at the end


class SoundDevices:
    """All the sound devices of one run. PortAudio can only restart them together."""

    def __init__(
        self,
        microphones: Iterable[devices.Microphone],
        options: LiveOptions,
        stopping: threading.Event,
    ) -> None:
        self.all: list[devices.Microphone | devices.Loudspeaker] = [*microphones]
        self._options, self._stop = options, stopping
        self._glitches_at_start = 0

    def add_speaker(self, target: str, spec: Spec, closing: ExitStack) -> devices.Loudspeaker:
        if target.startswith("virtual-mic"):
            closing.enter_context(virtual_microphone(int(spec.rate), min(spec.channels, 2)))
            speaker = devices.Loudspeaker("speaker:pulse", spec.channels, int(spec.rate))
        else:
            speaker = devices.Loudspeaker(target, spec.channels, self._options.rate)
            if self.all and speaker.may_be_heard_by_a_microphone:
                message = (
                    "if the microphone can hear the speaker, there will be feedback. Use headphones"
                )
                warnings.warn(message, HoplineWarning, stacklevel=3)
        self.all.append(speaker)
        return speaker

    def start(self, closing: ExitStack) -> None:
        closing.callback(devices.close_all, self.all, _LAST_CLOSE_SECONDS)
        self._start_devices(threading.Event())
        self._glitches_at_start = self.glitches

    @property
    def glitches(self) -> int:
        return sum(device.ring.glitches for device in self.all) - self._glitches_at_start

    def _start_devices(self, give_up: threading.Event) -> None:
        starts = [device.ring.position for device in self.all]
        for device in self.all:
            device.start(self._options.block)
        deadline = time.monotonic() + _FIRST_CALL_SECONDS
        for device, start in zip(self.all, starts, strict=True):
            while device.ring.position - start < _SETTLE_SECONDS / 2 * device.rate:
                if time.monotonic() > deadline:
                    raise HoplineError(
                        f"'{device.name}' opened, but moves no sound.\nSee `hopline doctor`."
                    )
                if give_up.wait(0.01):
                    return
        for device in self.all:
            device.ring.offsets.append(device.ring.offsets[-1])
            while len(device.ring.offsets) > 1:  # those of starting up are not typical
                device.ring.offsets.popleft()
        if self.all:
            give_up.wait(_SETTLE_SECONDS)

    def watch(self, seconds: float) -> None:
        """Raises if a device has failed, or waits for it. The run has lasted this many seconds."""
        for device in self.all:
            if device.error:
                raise RunError(f"'{device.name}' failed: {cause_of(device.error)}")
        if lost := self._lost_device():
            if not self._options.reconnect:
                raise RunError(
                    f"'{lost}' stopped after {seconds:.1f} s.\nPass reconnect=True to wait for it."
                )
            log.info("'%s' is gone. Waiting for it.", lost)
            self._wait_for_devices()
            if not self._stop.is_set():
                log.info("'%s' is back.", lost)

    def _lost_device(self) -> str | None:
        def silent() -> list[str]:
            now = time.perf_counter()
            return [
                d.name
                for d in self.all
                if d.stopped or now - d.ring.last_call > _SILENT_DEVICE_SECONDS
            ]

        if silent():
            time.sleep(0.2)  # this whole process may just have woken from a pause
        return next(iter(silent()), None)

    def _wait_for_devices(self) -> None:
        while not self._stop.is_set():
            devices.close_all(self.all, _CLOSE_SECONDS)
            if self._stop.wait(0.5):
                return
            with contextlib.suppress(HoplineError, devices.portaudio().PortAudioError):
                devices.rescan()
                self._start_devices(self._stop)
                return
