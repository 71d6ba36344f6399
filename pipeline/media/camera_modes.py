"""Asks a camera, through OpenCV, for a format in which it can hold its rate."""

from __future__ import annotations

from typing import Any, NamedTuple

WANTED_RATE = 30
_ENOUGH_RATE = 29.9  # so that 30000/1001 will do
MOTION_JPEG, YUYV = "MJPG", "YUYV"


class Mode(NamedTuple):
    """What a camera says that it gives."""

    width: int
    height: int
    rate: float
    """Zero if it does not say."""
    format: str
    """Four letters, as MJPG, or none if it does not say."""

    @staticmethod
    def of(capture: Any, cv2: Any) -> Mode:
        names = ("FRAME_WIDTH", "FRAME_HEIGHT", "FPS", "FOURCC")
        width, height, rate, code = (capture.get(getattr(cv2, f"CAP_PROP_{x}")) for x in names)
        letters = (int(code) % 2**32).to_bytes(4, "little").decode("latin-1").strip()
        is_named = letters.isascii() and letters.isalnum()
        rate = round(rate, 3) if 1 <= rate <= 240 else 0
        return Mode(int(width), int(height), rate, letters if is_named else "")

    @property
    def is_slow(self) -> bool:
        return 0 < self.rate < _ENOUGH_RATE

    def __str__(self) -> str:
        words = f"{self.width}×{self.height} {self.format}".strip()
        return f"{words} at {self.rate:g} frames a second" if self.rate else words


def ask_for_size(capture: Any, cv2: Any, size: tuple[int, int]) -> None:
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])


def ask_for_best_mode(capture: Any, cv2: Any, size: tuple[int, int] | None) -> None:
    """Keeps the camera's own format if that holds the size and the rate, or else tries Motion JPEG.

    OpenCV starts with uncompressed frames, which have no artefacts. But USB 2 carries only about
    10 of those a second at 720p.
    """
    first = Mode.of(capture, cv2)
    wanted = size or first[:2]

    def ask(letters: str) -> Mode:
        # In this order, since a driver fits the size to the format, and the rate to both.
        if letters:
            capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*letters.ljust(4)))
        ask_for_size(capture, cv2, wanted)
        capture.set(cv2.CAP_PROP_FPS, WANTED_RATE)
        return Mode.of(capture, cv2)

    def merit(mode: Mode) -> tuple[bool, float]:
        return mode[:2] == wanted, mode.rate if mode.is_slow else WANTED_RATE

    own = ask("")
    if merit(own) < (True, WANTED_RATE) and merit(ask(MOTION_JPEG)) <= merit(own):
        ask(own.format)
