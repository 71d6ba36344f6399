"""Shows the frames that come on standard input. `cv2.imshow` can hang beside PyAV, so this runs
in a process of its own, and imports nothing of Hopline's.
"""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from typing import Any

_ESCAPE = 27
_WIDEST_AT_FIRST = 1920  # so that it opens within most screens


def main(title: str, width: int, height: int) -> None:
    import cv2
    import numpy as np

    cv2.setNumThreads(1)  # the cores are for the graph
    frames = queue.Queue[Any](1)

    def read() -> None:
        # Unbuffered, so that leaving while this thread waits is safe.
        stdin = open(0, "rb", buffering=0)  # noqa: SIM115
        rgb, filled = np.empty((height, width, 3), np.uint8), 0
        while count := stdin.readinto(rgb.reshape(-1)[filled:].data):
            if not (filled := (filled + count) % rgb.size):
                frames.put(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        frames.put(None)

    cv2.namedWindow(title, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO | cv2.WINDOW_GUI_NORMAL)
    shown = min(width, _WIDEST_AT_FIRST)
    cv2.resizeWindow(title, shown, max(height * shown // width, 1))
    cv2.imshow(title, np.zeros((height, width, 3), np.uint8))
    cv2.waitKey(50)
    print("ready", flush=True)
    threading.Thread(target=read, daemon=True).start()
    while cv2.waitKey(1) not in (_ESCAPE, ord("q")):
        if cv2.getWindowProperty(title, cv2.WND_PROP_VISIBLE) < 1:
            return
        with contextlib.suppress(queue.Empty):
            if (frame := frames.get(timeout=0.02)) is None:
                return
            cv2.imshow(title, frame)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
