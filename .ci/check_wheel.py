"""Builds the wheel, installs it outside the checkout as a user would, and tests it there.

newest: on the newest Python of this machine, with the newest libraries.
floors: on the oldest Python that is supported, with each library at its floor in pyproject.toml.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = "opencv-headless,serve,speech,test"
TESTS = [
    "tests/compatibility/test_stored_formats.py",
    "tests/graphs/test_denoise.py",
    "tests/pipeline/media/test_media.py",
    "tests/pipeline/compiler/test_streamify.py",
    "tests/test_extras.py",
    # These stand for the libraries that the ones above hardly use.
    "tests/pipeline/run/test_network.py::test_nothing_is_said_to_a_server_whose_certificate_fails",
    "tests/pipeline/serve/test_endpoint.py",
    "tests/pipeline/serve/test_served_graphs.py",
    "tests/tools/test_commands.py::test_the_catalogues",
]
# `make test` runs these too, on a Python for which the floor is the newest PyAV.
FOR_THE_NEWEST_PYAV = [
    "tests/pipeline/media/test_damaged_files.py",
    "tests/pipeline/media/test_real_files.py",
    "tests/pipeline/media/test_video_files.py",
]
# These run although they are marked as long, since they depend most on a library's version.
LONG_TESTS = ["tests/nodes/test_codec.py::test_published_codecs_stream_from_their_own_classes"]
LONG_FOR_THE_NEWEST_PYAV = [
    "tests/pipeline/media/test_formats_table.py::test_a_file_comes_out_as_it_went_in",
    "tests/pipeline/media/test_video_files.py::test_call_cleans_both_from_one_file_to_one",
    "tests/pipeline/media/test_video_files.py::test_videos_from_encoders_and_phones",
]


class CheckFailed(Exception):
    pass


def run(*command: object, folder: Path, status: int = 0, **variables: str) -> str:
    done = subprocess.run(
        [str(word) for word in command],
        cwd=folder,
        # Installs skip byte-compiling, so each module must be compiled at its first import only.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,  # floors that contradict each other send pip on an endless search
    )
    if done.returncode != status:
        raise CheckFailed(f"{done.stdout}\n{done.args} ended with status {done.returncode}")
    return done.stdout


def pythons() -> dict[tuple[int, ...], Path]:
    """The supported ones on the path and in pyenv, by version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {}
    for folder in [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]:
        for path in folder.glob("python3.[1-9][0-9]"):
            answer = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            # Neither a pre-release matches, nor a pyenv shim for a version that is not selected.
            if match := re.fullmatch(r"Python (\d+)\.(\d+)\.(\d+)\s*", answer):
                found[tuple(map(int, match.groups()))] = path
    least = tuple(map(int, PROJECT["requires-python"].removeprefix(">=").split(".")))
    return {version: path for version, path in found.items() if version >= least}


def floors() -> str:
    """As pip's constraints, which bind only the packages that get installed."""
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    pattern = re.compile(r"([\w-]+)(?:\[.*\])?>=([\d.]+)")
    matches = (pattern.match(requirement) for group in groups for requirement in group)
    return "".join(f"{match[1]}=={match[2]}\n" for match in matches if match)


def build_wheel(folder: Path) -> Path:
    """From a copy, since setuptools would add what earlier builds left in the checkout."""
    source = folder / "source"
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=leftovers)
    log = run(sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", source, folder=folder)
    if warnings := re.findall(r"^.*[Ww]arning: .*$", log, re.MULTILINE):
        raise CheckFailed("\n".join(["building the wheel warns:", *warnings]))
    return next(folder.glob("hopline-*.whl"))


def check(name: str, python: Path, wheel: Path) -> str:
    began, home = time.monotonic(), wheel.parent / name
    work, programs = home / "work", home / "venv/bin"
    shutil.copytree(ROOT / "tests", work / "tests")
    shutil.copy(ROOT / "pyproject.toml", work)
    (home / "shared").symlink_to(ROOT.parent / "shared")
    variables = {"HOPLINE_CACHE": str(home / "cache")}
    if name == "floors":
        (home / "floors.txt").write_text(floors())
        variables["PIP_CONSTRAINT"] = str(home / "floors.txt")

    def installed(program: str, *arguments: object, status: int = 0) -> str:
        return run(programs / program, *arguments, folder=work, status=status, **variables)

    run(python, "-m", "venv", home / "venv", folder=work)
    installed("pip", "install", "--no-compile", wheel)

    # The main job needs no extra.
    installed("hopline", "demo")
    run("ffmpeg", "-i", "hopline-demo/before.wav", "-ar", 44100, "noisy.mp3", folder=work)
    installed("hopline", "run", "denoise", "-i", "noisy.mp3", "-o", "clean.wav")
    plan = json.loads(installed("hopline", "plan", "denoise", "--rate", 44100, "--json"))
    if (backends := {region["backend"] for region in plan["regions"]}) != {"native"}:
        raise CheckFailed(f"denoise runs on {backends}")

    # The command that a missing extra names must be the one that adds it.
    on_onnx = ("run", "vad", "-i", "noisy.mp3", "-o", "speech.jsonl", "--backend", "onnx")
    advice = installed("hopline", *on_onnx, status=2).rpartition("Run:")[2]
    run("sh", "-c", advice, folder=work, **variables)
    installed("hopline", *on_onnx)

    installed("pip", "install", "--no-compile", f"{wheel}[{EXTRAS}]")
    tests, long_tests, options = TESTS, LONG_TESTS, ["-q"]
    if name == "newest":
        tests, long_tests = [*tests, *FOR_THE_NEWEST_PYAV], [*long_tests, *LONG_FOR_THE_NEWEST_PYAV]
        options += ["-n", "2", "--dist", "worksteal"]  # or it would go on alone, on one core
    tested = installed("pytest", *options, "-m", "not long and not loopback", *tests)
    tested += installed("pytest", *options, *long_tests)
    pattern = r"^(?:av|numpy|torch|transformers)==.*"
    versions = ", ".join(re.findall(pattern, installed("pip", "freeze"), re.MULTILINE))
    python_version = installed("python", "--version").strip()
    return f"{name}: {python_version}, {versions}; {time.monotonic() - began:.0f} s\n{tested}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["newest", "floors"])
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it there")
    options, found = parser.parse_args(), pythons()
    chosen = {"newest": found[max(found)], "floors": found[min(found)]}
    names = [options.only] if options.only else list(chosen)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as threads:
        wheel = build_wheel((options.keep or Path(temporary)).absolute())
        for report in threads.map(lambda name: check(name, chosen[name], wheel), names):
            print(report, flush=True)


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as failure:
        sys.exit(str(failure))
