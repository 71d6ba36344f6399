"""Runs the code blocks of a page of the manual."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from hopline.tools.commands.demo import CLIP

from support.programs import ffmpeg
from support.server import serving

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def has_examples(page):
    return any(
        language in ("python", "sh") and not title
        for language, title, _ in BLOCK.findall(page.read_text("utf-8"))
    )


@contextlib.contextmanager
def _text_of(page):
    text = page.read_text("utf-8")
    if "Client(" not in text:
        yield text
        return
    with serving("denoise", "--rate", 16000) as server:
        yield text.replace("http://127.0.0.1:8000", server.url)


def run_examples(page, folder):
    """Blocks with a title are files. `sh` blocks and the other Python blocks run, in order."""
    assert has_examples(page)
    ffmpeg("-i", CLIP, "-t", 2, "-ar", 44100, folder / "noisy.mp3")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with _text_of(page) as text:
        for language, title, code in BLOCK.findall(text):
            if title:
                (folder / title).write_text(code)
            elif language in ("python", "sh"):
                program = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
                done = subprocess.run(
                    [*program, code],
                    cwd=folder,
                    env=os.environ | {"PATH": path},
                    capture_output=True,
                    text=True,
                )
                assert done.returncode == 0, f"{code}\n{done.stderr}"
