"""The manual's examples run, and its generated pages are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hopline.tools import manual
from hopline.tools.commands.demo import CLIP

from support.programs import ROOT, ffmpeg
from support.server import serving

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("models/*/*.md")),
]


def runnable(page):
    return any(
        language in ("python", "sh") and not title
        for language, title, _ in BLOCK.findall(page.read_text("utf-8"))
    )


@pytest.fixture
def page_text(page):
    text = page.read_text("utf-8")
    if "Client(" not in text:
        yield text
        return
    with serving("denoise", "--rate", 16000) as server:
        yield text.replace("http://127.0.0.1:8000", server.url)


@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page_text, tmp_path):
    """Blocks with a title are files. `sh` blocks and the other Python blocks run, in order."""
    ffmpeg("-i", CLIP, "-t", 2, "-ar", 44100, tmp_path / "noisy.mp3")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = 0
    for language, title, code in BLOCK.findall(page_text):
        if title:
            (tmp_path / title).write_text(code)
        elif language in ("python", "sh"):
            command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
            done = subprocess.run(
                command,
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            ran += 1
    assert ran


@pytest.mark.parametrize("page", manual.PAGES)
def test_a_generated_page_is_current(page):
    assert (ROOT / "docs" / page).read_text("utf-8") == manual.PAGES[page](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
