"""Runs a LADSPA plug-in in this process, as a sound server would."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_ulong, c_void_p
from pathlib import Path

import numpy as np

from hopline.errors import RunError
from hopline.program.value import FLOAT, Array
from hopline.runtime.closing import Closing

_INPUT, _OUTPUT, _CONTROL, _AUDIO = 1, 2, 4, 8
_DEFAULT_BITS = 0x3C0
_SHARES_OF_RANGE = {0x40: 0, 0x80: 0.25, 0xC0: 0.5, 0x100: 0.75, 0x140: 1}
_FIXED_DEFAULTS = {0: 0, 0x200: 0, 0x240: 1, 0x280: 100, 0x2C0: 440}


class _Hint(ctypes.Structure):
    _fields_ = (("flags", c_int), ("lower", c_float), ("upper", c_float))

    @property
    def default(self) -> float:
        if (bits := self.flags & _DEFAULT_BITS) in _FIXED_DEFAULTS:
            return _FIXED_DEFAULTS[bits]
        return float(self.lower + _SHARES_OF_RANGE[bits] * (self.upper - self.lower))


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("id", c_ulong),
        ("label", c_char_p),
        ("properties", c_int),
        ("name", c_char_p),
        ("maker", c_char_p),
        ("copyright", c_char_p),
        ("port_count", c_ulong),
        ("port_kinds", POINTER(c_int)),
        ("port_names", POINTER(c_char_p)),
        ("port_hints", POINTER(_Hint)),
        ("data", c_void_p),
        ("instantiate", CFUNCTYPE(c_void_p, c_void_p, c_ulong)),
        ("connect_port", CFUNCTYPE(None, c_void_p, c_ulong, c_void_p)),
        ("activate", CFUNCTYPE(None, c_void_p)),
        ("run", CFUNCTYPE(None, c_void_p, c_ulong)),
        ("unused", c_void_p * 3),
        ("cleanup", CFUNCTYPE(None, c_void_p)),
    )


class Plugin(Closing):
    """One instance, with its controls at their defaults."""

    def __init__(self, path: Path, rate: int) -> None:
        describe = ctypes.CDLL(str(path.absolute())).ladspa_descriptor
        describe.argtypes, describe.restype = [c_ulong], POINTER(_Descriptor)
        self.descriptor = about = describe(0).contents
        self._handle = about.instantiate(ctypes.addressof(about), rate)
        if not self._handle:
            raise RunError(f"the plug-in {path} does not start at {rate} Hz.")
        kinds = dict(enumerate(about.port_kinds[: about.port_count]))
        self._inputs = [port for port, kind in kinds.items() if kind == _AUDIO | _INPUT]
        self._outputs = [port for port, kind in kinds.items() if kind == _AUDIO | _OUTPUT]
        self.controls: dict[str, c_float] = {}
        """By name. The plug-in writes to the last, which is its latency."""
        self._values = {
            p: c_float(about.port_hints[p].default) for p in kinds if kinds[p] & _CONTROL
        }
        for port, value in self._values.items():
            self.controls[about.port_names[port].decode()] = value
            about.connect_port(self._handle, port, ctypes.addressof(value))
        self.activate()

    def activate(self) -> None:
        """Starts a new signal."""
        self.descriptor.activate(self._handle)

    def run(self, chunk: Array) -> Array:
        """From (channels, n) to the same. It works in place on a copy, as most hosts do."""
        memory = np.zeros((max(len(self._inputs), len(self._outputs)), chunk.shape[1]), FLOAT)
        memory[: len(self._inputs)] = chunk
        for ports in (self._inputs, self._outputs):
            for port, row in zip(ports, memory, strict=False):
                self.descriptor.connect_port(self._handle, port, row.ctypes.data)
        self.descriptor.run(self._handle, chunk.shape[1])
        return memory[: len(self._outputs)]

    def close(self) -> None:
        if handle := self._handle:
            self._handle = None
            self.descriptor.cleanup(handle)
