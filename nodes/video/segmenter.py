"""Finds people in frames with MediaPipe's selfie segmenter, which LiteRT runs."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.graph.node import HostNode, RelativePath, Specs, require
from hopline.graph.spec import Spec
from hopline.media.pixels import Converter
from hopline.nodes.video import each_frame
from hopline.program.value import Array

FILE_NAMES = ("selfie_segmentation_landscape.tflite", "selfie_segmentation.tflite")
"""Those that are looked for, the better one first."""
_PUBLISHED_AT = f"https://storage.googleapis.com/mediapipe-assets/{FILE_NAMES[0]}"
_WHERE_TO_GET = f"Google publishes the segmenter at\n  {_PUBLISHED_AT}"
_OWN_MODELS = "A model of your own goes into a `torch` or `onnx` node: see docs/blur.md."
_STDERR = 2
_REDIRECTING = threading.Lock()


def installed_model() -> Path:
    """The segmenter that the user has saved for good."""
    named = os.environ.get("HOPLINE_MODELS")
    folder = Path(named).expanduser() if named else platformdirs.user_data_path("hopline", False)
    for name in FILE_NAMES:
        if (folder / name).is_file():
            return folder / name
    raise HoplineError(
        f"it needs a model that finds people, which Hopline does not include.\n{_WHERE_TO_GET}\n"
        f"Save it once as\n  {folder / FILE_NAMES[0]}\nor name it with --set model=FILE."
    )


@contextlib.contextmanager
def _without_info_lines() -> Iterator[None]:
    """LiteRT writes a notice straight to standard error as it starts, and has no switch for that.

    So we hold back what the process writes there meanwhile, and then pass on all other lines.
    """
    with _REDIRECTING, contextlib.ExitStack() as stack:
        try:
            stderr = stack.enter_context(os.fdopen(os.dup(_STDERR), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
        except OSError:  # there is no standard error, or no folder for the file
            held = None
        if held is None:
            yield
            return
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if not line.startswith(b"INFO: "))


class _Segmenter:
    """A .tflite file that has been shown to turn a picture into a mask. For one thread."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise HoplineError(f"there is no file {path}.\n{_WHERE_TO_GET}")
        require_extra("blur", "it", "ai_edge_litert")
        from ai_edge_litert.interpreter import Interpreter

        try:
            with _without_info_lines():
                self._interpreter = Interpreter(model_path=str(path), num_threads=1)
                self._interpreter.allocate_tensors()
            self._require_one_picture_and_one_mask()
            trial = self(np.zeros((*self.size[::-1], 3), np.uint8))
            if trial.min() < -0.01 or trial.max() > 1.01:
                raise ValueError("its output is not in 0..1")
        except (ValueError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise HoplineError(
                f"{path} is not a selfie segmenter: {reason}.\n{_WHERE_TO_GET}\n{_OWN_MODELS}"
            ) from None
        self.mask_shape = trial.shape

    def _require_one_picture_and_one_mask(self) -> None:
        sides = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        for ports, verb, channels in zip(sides, ("takes", "gives"), (3, 1), strict=True):
            found = [(np.dtype(port["dtype"]).name, port["shape"].tolist()) for port in ports]
            match found:
                case [("float32", [1, height, width, last])] if (
                    last == channels and min(height, width) > 1
                ):
                    continue
            listed = ", ".join(f"{dtype} {shape}" for dtype, shape in found)
            raise ValueError(f"it {verb} {listed}, and not float32 [1, height, width, {channels}]")
        (self._input,), (self._output,) = sides

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that it takes."""
        _, height, width, _ = self._input["shape"].tolist()
        return width, height

    def __call__(self, rgb: Array) -> Array:
        """From bytes of (height, width, 3), to (1, height, width)."""
        self._interpreter.set_tensor(self._input["index"], rgb[None] * np.float32(1 / 255))
        self._interpreter.invoke()
        return np.asarray(self._interpreter.get_tensor(self._output["index"])[..., 0])


class PersonMask(HostNode):
    """Gives features of (1, height, width), at its model's size: how likely each pixel is a person.

    It runs MediaPipe's selfie segmenter on every frame, and needs the `blur` extra.
    """

    takes_deep_video = True
    model: RelativePath | None = None
    """The segmenter's .tflite file. By default, the one that is saved in Hopline's data folder."""

    def takes_planes(self, inputs: Specs) -> bool:
        return True

    def _load(self) -> _Segmenter:
        return _Segmenter(self.model or installed_model())

    def output_specs(self, inputs: Specs) -> Spec:
        return Spec("features", require(inputs, "in", "video").rate, self._load().mask_shape)

    def open(self, inputs: Specs) -> None:
        self._segmenter, self._converter, self._given = self._load(), Converter(), inputs["in"]

    def _mask(self, frame: Array) -> Array:
        return self._segmenter(self._converter.as_rgb(frame, self._given, self._segmenter.size))

    def process(self, *chunks: Array) -> Array:
        return each_frame(self._mask, *chunks)

    def save(self) -> dict[str, Any]:
        return {}
