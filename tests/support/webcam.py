"""A stand-in for OpenCV's capture of a webcam on USB 2, which behaves as its V4L2 backend does."""

import io
import time

import numpy as np
from PIL import Image

USB_2 = {"YUYV": {(640, 480): 30, (1280, 720): 10}, "MJPG": {(640, 480): 30, (1280, 720): 30}}
RED = (81, 90, 240)  # in BT.601


def plug_in(monkeypatch, modes=USB_2, backend="V4L2", broken=0):
    """It films pure red. Its first `broken` frames are cut short."""
    import cv2

    class Capture:
        def __init__(self, name):
            self.format, self.size, self.converts = next(iter(modes)), (640, 480), True
            self.width, self.count = 640, 0
            self.fit(self.size)

        def fit(self, size):
            self.size = min(modes[self.format], key=lambda x: abs(np.prod(x) - np.prod(size)))

        def set(self, name, value):
            if name == cv2.CAP_PROP_FOURCC:
                letters = int(value).to_bytes(4, "little").decode()
                self.format = letters if letters in modes else self.format
                self.fit(self.size)
            elif name == cv2.CAP_PROP_FRAME_WIDTH:
                self.width = value
            elif name == cv2.CAP_PROP_FRAME_HEIGHT:
                self.fit((self.width, value))
            elif name == cv2.CAP_PROP_CONVERT_RGB:
                self.converts = bool(value)
            return True

        def get(self, name):
            return {
                cv2.CAP_PROP_FOURCC: float(int.from_bytes(self.format.encode(), "little")),
                cv2.CAP_PROP_FRAME_WIDTH: float(self.size[0]),
                cv2.CAP_PROP_FRAME_HEIGHT: float(self.size[1]),
                cv2.CAP_PROP_FPS: float(modes[self.format][self.size]),
            }[name]

        def grab(self):
            time.sleep(1 / modes[self.format][self.size])
            return True

        def read(self):
            self.grab()
            (width, height), self.count = self.size, self.count + 1
            if self.converts:
                return True, np.full((height, width, 3), (0, 0, 255), np.uint8)
            data = bytes((RED[0], RED[1], RED[0], RED[2])) * (width * height // 2)
            if self.format == "MJPG":
                picture = Image.new("RGB", self.size, "red")
                picture.save(file := io.BytesIO(), "jpeg", subsampling="4:2:2")
                data = file.getvalue()
            return True, np.frombuffer(data[:20] if self.count <= broken else data, "u1")[None]

        def isOpened(self):
            return True

        def getBackendName(self):
            return backend

        def release(self):
            pass

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
