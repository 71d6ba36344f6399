"""The picture of a plan, which the studio shows too."""

from xml.etree import ElementTree

import pytest

from support.programs import hopline_command


@pytest.mark.long
def test_plan_draws_each_node_with_its_delay_cost_and_backend():
    drawing = ElementTree.fromstring(hopline_command("plan", "dereverb", "--svg").stdout)
    words = [text.text or "" for text in drawing.iter("{http://www.w3.org/2000/svg}text")]
    _, backend, figures = words[words.index("flow") + 1 :][:3]
    assert (
        backend == "native #1"
        and figures.startswith("delay 1.88 ms")
        and figures.endswith(("µs", " ms"))
        and " · " in figures
    )
    assert len(drawing.findall("{http://www.w3.org/2000/svg}path")) == 17
