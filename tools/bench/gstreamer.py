"""The system's GStreamer, through its C interface: its launcher cannot set a filter's taps."""

from __future__ import annotations

import ctypes
import ctypes.util
import time
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_double, c_size_t, c_uint64, c_void_p
from typing import Any

from hopline.errors import RunError

_NULL, _PLAYING = 1, 4  # states of a pipeline
_END = 1  # the message that a stream has ended
_DOUBLE = 15 << 2  # GLib's number for the type


class GStreamer:
    """The loaded library, which runs and times pipelines."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._call("gst_init", None, None)

    @classmethod
    def installed(cls) -> GStreamer | None:
        path = ctypes.util.find_library("gstreamer-1.0")
        found = cls(path) if path else None
        return found if found and found.has_element("audioiirfilter") else None

    def has_element(self, name: str) -> bool:
        return bool(self._call("gst_element_factory_find", name.encode()).value)

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._library, name)
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def _array(self, numbers: Iterable[float]) -> c_void_p:
        array, value = self._call("g_value_array_new", 0), (c_uint64 * 3)()
        self._call("g_value_init", value, c_size_t(_DOUBLE))
        for number in numbers:
            self._call("g_value_set_double", value, c_double(number))
            self._call("g_value_array_append", array, value)
        return array

    def seconds(self, description: str, arrays: Mapping[tuple[str, str], Iterable[float]]) -> float:
        """Runs a pipeline to its end. `arrays` are set first, by element and property."""
        pipeline = self._call("gst_parse_launch", c_char_p(description.encode()), None)
        for (name, key), numbers in arrays.items():
            element = self._call("gst_bin_get_by_name", pipeline, name.encode())
            self._call("g_object_set", element, key.encode(), self._array(numbers), None)
        bus, began = self._call("gst_element_get_bus", pipeline), time.perf_counter()
        self._call("gst_element_set_state", pipeline, _PLAYING)
        ended = self._call("gst_bus_timed_pop_filtered", bus, c_uint64(60 * 10**9), _END)
        seconds = time.perf_counter() - began
        self._call("gst_element_set_state", pipeline, _NULL)
        if not ended.value:
            raise RunError("the GStreamer pipeline did not reach its end.")
        return seconds
