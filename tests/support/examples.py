"""Runs the code blocks of a page of the manual."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hopline.tools.commands.demo import CLIP

from support.programs import ffmpeg, forked_python
from support.server import serving

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
_PROGRAMS = Path(sys.executable).parent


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


@contextlib.contextmanager
def _folder_with_hopline(python):
    """For the front of PATH. Its `hopline` is the installed script, started by that Python."""
    with tempfile.TemporaryDirectory() as folder:
        command = shlex.join([*python, str(_PROGRAMS / "hopline")])
        (script := Path(folder, "hopline")).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o700)
        yield folder


def run_examples(page, folder, fresh=False):
    """Blocks with a title are files. `sh` blocks and the other Python blocks run, in order.

    Each program is a fork with its imports done, unless `fresh` asks for new interpreters.
    """
    assert has_examples(page)
    ffmpeg("-i", CLIP, "-t", 2, "-ar", 44100, folder / "noisy.mp3")
    python = [sys.executable] if fresh else forked_python()
    interpreters = {"python": [*python, "-c"], "sh": ["sh", "-ec"]}
    with _text_of(page) as text, _folder_with_hopline(python) as commands:
        path = os.pathsep.join([commands, str(_PROGRAMS), os.environ["PATH"]])
        for language, title, code in BLOCK.findall(text):
            if title:
                (folder / title).write_text(code)
            elif language in interpreters:
                done = subprocess.run(
                    [*interpreters[language], code],
                    cwd=folder,
                    env=os.environ | {"PATH": path},
                    capture_output=True,
                    text=True,
                )
                assert done.returncode == 0, f"{code}\n{done.stderr}"
