"""Shows the frames that come on standard input. `cv2.imshow` can hang beside PyAV, so this runs
in a process of its own, and imports nothing of Hopline's.
"""

from __future__ import annotations

import contextlib
import queue
import sys
import threading

_ESCAPE = 27


def main(title: str, width: int, height: int) -> None:
    import cv2
    import numpy as np

    frames = queue.Queue[bytes](1)

    def read() -> None:
        # Unbuffered, so that leaving while this thread waits is safe.
        stdin, size = open(0, "rb", buffering=0), 3 * width * height  # noqa: SIM115
        frame = bytearray()
        while part := stdin.read(size - len(frame)):
            frame += part
            if len(frame) == size:
                frames.put(bytes(frame))
                frame.clear()
        frames.put(b"")

    cv2.namedWindow(title, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO | cv2.WINDOW_GUI_NORMAL)
    cv2.resizeWindow(title, width, height)
    cv2.imshow(title, np.zeros((height, width, 3), np.uint8))
    cv2.waitKey(50)
    print("ready", flush=True)
    threading.Thread(target=read, daemon=True).start()
    while cv2.waitKey(1) not in (_ESCAPE, ord("q")):
        if cv2.getWindowProperty(title, cv2.WND_PROP_VISIBLE) < 1:
            return
        with contextlib.suppress(queue.Empty):
            if not (frame := frames.get(timeout=0.02)):
                return
            planes = np.frombuffer(frame, np.uint8).reshape(3, height, width)
            cv2.imshow(title, cv2.merge(list(planes[::-1])))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
