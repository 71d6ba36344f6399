"""What a user without an extra, or with another build of its library, is told."""

import importlib.metadata
import shlex
import sys
import tomllib

import numpy as np
import pytest

import hopline
from hopline import extras
from hopline.graph.spec import Spec
from hopline.media.camera import Camera
from hopline.media.window import Window

from support.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip"]


@pytest.fixture
def installed(monkeypatch):
    """The builds of ONNX Runtime and OpenCV that pip knows of."""
    names, real = [], importlib.metadata.distributions

    def distributions(name=None, **options):
        if name and name.startswith(("onnxruntime", "opencv")):
            return [name] if name in names else []
        return real(name=name, **options)

    monkeypatch.setattr(importlib.metadata, "distributions", distributions)
    return names


def command_in(caught):
    return shlex.split(str(caught.value).partition("Run:")[2])


def test_no_build_of_onnx_runtime_or_opencv_comes_unless_it_is_asked_for():
    optional = PROJECT["optional-dependencies"]
    others = [optional[name] for name in ("eval", "ray", "serve", "speech")]
    for requirements in (PROJECT["dependencies"], *others):
        assert not any(word in str(requirements) for word in ("onnxruntime", "opencv", "[onnx"))


@pytest.mark.parametrize(
    ("module", "package", "use"),
    [
        ("onnxruntime", "onnxruntime>=", lambda: hopline.load("gate").process(np.zeros(9, "f"), 16000, backend="onnx")),
        ("cv2", "opencv-python>=", lambda: Camera("camera")),
        ("cv2", "opencv-python>=", lambda: Window("title", Spec.video(30, 64, 48))),
    ],
)  # fmt: skip
def test_a_missing_library_gets_the_command_that_adds_it(
    module, package, use, installed, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("DISPLAY", "unused")
    with pytest.raises(hopline.HoplineError, match=f"needs {module}") as caught:
        use()
    *program, requirement = command_in(caught)
    assert program == [*PIP, "install"] and requirement.startswith(package)


def test_a_headless_opencv_is_replaced_for_a_window_and_not_overwritten(
    installed, tmp_path, monkeypatch
):
    installed.append("opencv-python-headless")
    (tmp_path / "cv2.py").write_text("raise SystemExit('The function is not implemented')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DISPLAY", "unused")
    with pytest.raises(hopline.HoplineError, match="not headless") as caught:
        Window("title", Spec.video(30, 64, 48))
    wanted = PROJECT["optional-dependencies"]["opencv"]
    assert command_in(caught) == [
        *PIP,
        "uninstall",
        *installed,
        "--yes",
        "&&",
        *PIP,
        "install",
        *wanted,
    ]


def test_the_command_names_libraries_and_never_hopline_itself():
    """Hopline is installed from a clone, so its name could fetch someone else's package."""
    words = shlex.split(extras.install_command("ray"))[len(PIP) + 1 :]
    assert {word.split("<")[0].split(">")[0] for word in words} >= {"fastapi", "ray[serve]"}
    assert not any("hopline" in word for word in words)
