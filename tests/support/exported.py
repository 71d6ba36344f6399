"""Builds a C export into a program that makes a list of calls, and makes the same on a Stream."""

import io
import itertools
import re
import struct
import subprocess
import warnings
from pathlib import Path

import numpy as np

from support.commands import invoke
from support.programs import require

HARNESS = Path(__file__).with_name("export_harness.c")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITIZED = [
    "gcc",
    "-O1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]
FOR_ARM = ["aarch64-linux-gnu-gcc", "-O2", "-static"]
FLUSH, RESET, OTHER_STREAM = ("flush",), ("reset",), ("other",)
_LETTERS = {"push": b"p", "process": b"c", "in place": b"i", "flush": b"f", "set": b"s", "reset": b"r", "other": b"o", "latency": b"l", "bad samples": b"b"}  # fmt: skip
_WITH_SAMPLES = ("push", "process", "in place", "flush")


def export_c(graph, folder, *options):
    invoke("export", graph, "--format", "c", "-o", folder, *options)
    return folder


def chunks(x, seed=0, call="push", longest=8192):
    """Calls for all of x, in chunks of every order of size. Some are empty."""
    rng, cuts = np.random.default_rng(seed), [0]
    while cuts[-1] < x.shape[-1]:
        cuts.append(cuts[-1] + min(int(2 ** rng.uniform(-1, 13.5)), longest))
    return [(call, np.atleast_2d(x)[:, a:b]) for a, b in itertools.pairwise(cuts)]


def joined(results):
    return np.concatenate([x for x in results if isinstance(x, np.ndarray)], -1)


class Exported:
    def __init__(self, folder, compiler=SANITIZED, emulator=()):
        require(compiler[0], *emulator[:1])
        (header,) = folder.glob("*.h")
        self.folder, self.prefix, self.header = folder, header.stem, header.read_text()
        self.outputs = int(re.search(r"_OUTPUT_CHANNELS (\d+)", self.header)[1])
        names = [f"-Dgraph(x)={self.prefix}_##x", f"-DGRAPH(x)={self.prefix.upper()}_##x"]
        names += [f"-Dstream_type={self.prefix}", "-include", header]
        program = folder.with_name(f"{folder.name}-{Path(compiler[0]).name}")
        sources = [HARNESS, f"{self.prefix}.c", f"{self.prefix}_model.o"]
        command = [*compiler, *STRICT, *names, *sources, "-o", program]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0 and not built.stderr, built.stderr
        self.command = [*emulator, program]

    def run(self, calls):
        """For each call, its samples, or else the number that it returned."""
        done = subprocess.run(
            self.command, input=b"".join(map(_packed, calls)), capture_output=True
        )
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()
        written, results = io.BytesIO(done.stdout), []
        for call, *_ in calls:
            (result,) = struct.unpack("i", written.read(4))
            if call in _WITH_SAMPLES and result >= 0:
                samples = np.frombuffer(written.read(4 * result * self.outputs), "f")
                result = samples.reshape(self.outputs, result)
            results.append(result)
        return results


def _packed(call):
    match call:
        case ("set", name, value):
            count, rest = len(name.encode()), name.encode() + struct.pack("d", value)
        case (_, int(count)):
            rest = b""
        case (_, samples):
            count, rest = samples.shape[1], samples.astype("f").tobytes()
        case _:
            count, rest = 0, b""
    return _LETTERS[call[0]] + struct.pack("i", count) + rest


def on_stream(graph, calls, rate, channels=1):
    """The same calls in Python. Channels follow one another, as an export has them."""

    def rows(made):
        signals = [made[name] for name in graph.outputs] if isinstance(made, dict) else [made]
        return np.concatenate(
            [x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1]) for x in signals]
        )

    results = []
    with (
        graph.open(rate, channels, backend="native", threads=1) as stream,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*NaN or infinity")
        for call, *arguments in calls:
            if call == "push":
                parts = np.split(arguments[0], len(graph.inputs))
                results.append(rows(stream.push(dict(zip(graph.inputs, parts, strict=True)))))
            elif call == "set":
                stream.set(*arguments)
                results.append(0)
            else:
                results.append(rows(stream.flush()) if call == "flush" else stream.bad_samples)
    return results
