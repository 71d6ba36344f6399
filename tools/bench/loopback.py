"""A private PulseAudio server: real sound devices without hardware. The tests use it too.

It has one stereo bus. Programs hear the left channel as their microphone and play onto the
right, so one recording of the bus shows what went in and what came out, on one clock.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hopline.errors import HoplineError
from hopline.program.value import Array

RATE = 48000
_ONE_SIDE = "channels=1 channel_map=mono remix=no master_channel_map=front-"
_MODULES = (
    "module-native-protocol-unix",
    f"module-null-sink sink_name=bus rate={RATE} channels=2 format=float32le norewinds=1",
    f"module-remap-sink sink_name=voice master=bus {_ONE_SIDE}left",
    f"module-remap-source source_name=mic master=bus.monitor {_ONE_SIDE}left",
    f"module-remap-sink sink_name=speaker master=bus {_ONE_SIDE}right",
)
_RAW = ("--raw", "--format=float32le", f"--rate={RATE}")


def is_installed() -> bool:
    return all(map(shutil.which, ("pulseaudio", "pactl", "paplay", "parec")))


class Loopback:
    """The server, which starts at once. Programs reach it through `environment`."""

    def __init__(self) -> None:
        if not is_installed():
            raise HoplineError(
                "the loopback needs PulseAudio.\n"
                "Install pulseaudio, pulseaudio-utils, libportaudio2 and libasound2-plugins."
            )
        self._folder = Path(tempfile.mkdtemp(prefix="hopline"))
        (self._folder / "client.conf").write_text("autospawn = no\n")
        self.environment = os.environ | {
            "XDG_RUNTIME_DIR": str(self._folder),
            "PULSE_SERVER": f"unix:{self._folder}/pulse/native",
            "PULSE_STATE_PATH": str(self._folder),
            "PULSE_COOKIE": str(self._folder / "cookie"),
            "PULSE_CLIENTCONFIG": str(self._folder / "client.conf"),
            "PULSE_SOURCE": "mic",
            "PULSE_SINK": "speaker",
        }
        self.start()

    def start(self) -> None:
        loads = [part for module in _MODULES for part in ("-L", module)]
        flags = ("-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no")
        self._server = subprocess.Popen(
            ["pulseaudio", *flags, *loads], env=self.environment, stderr=subprocess.DEVNULL
        )
        deadline = time.monotonic() + 20
        while "speaker" not in self.pactl("list", "short", "sinks"):
            if time.monotonic() > deadline or self._server.poll() is not None:
                self.close()
                raise HoplineError("PulseAudio did not start.\nRun `pulseaudio -n` to see why.")
            time.sleep(0.05)

    def pactl(self, *arguments: str) -> str:
        return subprocess.run(
            ["pactl", *arguments], env=self.environment, capture_output=True, text=True, check=False
        ).stdout

    def stop(self) -> None:
        self._server.kill()
        self._server.wait()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _client(self, *arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
        with subprocess.Popen([*map(str, arguments)], env=self.environment) as process:
            try:
                yield process
            finally:
                process.terminate()

    @contextmanager
    def speaking(self, signal: Array) -> Iterator[subprocess.Popen[bytes]]:
        """Plays mono at `RATE` into the microphone."""
        signal.astype(np.float32).tofile(path := self._folder / "voice.raw")
        with self._client(
            "paplay", *_RAW, "--channels=1", "--latency-msec=200", "-d", "voice", path
        ) as process:
            yield process

    @contextmanager
    def recording(self, source: str = "bus.monitor") -> Iterator[list[Array]]:
        """Afterwards the list holds the two channels: the microphone's, and the speaker's."""
        channels, path = list[Array](), self._folder / "bus.raw"
        with self._client("parec", *_RAW, "--channels=2", "--latency-msec=50", "-d", source, path):
            yield channels
            time.sleep(0.3)
        samples = np.fromfile(path, np.float32)
        channels += list(samples[: len(samples) // 2 * 2].reshape(-1, 2).T)


def lag(early: Array, late: Array) -> int:
    """How many samples after `early` it is found again in `late`."""
    size = 1 << (len(early) + len(late)).bit_length()
    match = np.fft.irfft(np.fft.rfft(late, size) * np.fft.rfft(early, size).conj())
    return int(match[: len(late)].argmax())
