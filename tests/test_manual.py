"""The manual's examples run, and its generated pages are current."""

import re

import pytest

from hopline.tools import manual

from support.examples import has_examples, run_examples
from support.programs import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("models/*/*.md")),
]
README = ROOT / "README.md"
WITH_EXAMPLES = [page for page in PAGES if page != README and has_examples(page)]


def test_the_readmes_examples_run(tmp_path):
    run_examples(README, tmp_path, fresh=True)


@pytest.mark.long
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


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
