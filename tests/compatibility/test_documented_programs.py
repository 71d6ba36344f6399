"""A program that follows the manual of a release keeps working.

version1/manual holds the examples of commit 6ed0b1e, word for word. Change one only together
with an upgrade step in the changelog.
"""

import operator
import os

import pytest
import torch

import hopline
import hopline.tools

from support.examples import BLOCK, run_examples
from support.programs import ROOT, hopline_command
from support.version1 import FOLDER, own_model

PAGES = sorted(FOLDER.glob("manual/*.txt"))
NAMES = {
    "": "load streamify scan noise Live HoplineError HoplineWarning RunError PoolFull NotStreamable testing.check",
    "Graph.": "process open open_pool plan from_features",
    "Pool.": "open push step",
    "Stream.": "push flush set queue take close bad_samples save_state load_state",
    "ModelStream.": "flush reset save_state load_state",
    "TensorNode.": "input_ports output_specs build live fingerprint",
    "HostNode.": "input_ports output_specs live setting open process flush close hop_steps delay_steps save restore recover in_step slow backlog_seconds",
    "tools.LiveRun.": "wait set report",
    "tools.Client.": "push set gap flush",
}  # fmt: skip


def blocks(page):
    """Its files, and the code that runs."""
    found = BLOCK.findall(page.read_text("utf-8"))
    return [block for block in found if block[1] or block[0] in ("python", "sh")]


def is_still_in_the_manual(page):
    """Then test_manual.py runs it: a page of today begins with the very same examples."""
    released, today = blocks(page), [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return any(blocks(each)[: len(released)] == released for each in today)


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [page for page in PAGES if not is_still_in_the_manual(page)], ids=lambda page: page.stem
)
def test_the_released_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("owner", NAMES)
def test_the_documented_names_exist(owner):
    for name in NAMES[owner].split():
        operator.attrgetter(owner + name)(hopline)


def test_the_documented_attributes_mean_what_they_did():
    specs = []

    class Listener(hopline.HostNode):
        def open(self, inputs):
            specs.append(inputs["in"])

        def process(self, chunk):
            return chunk

    hopline.testing.check(Listener())
    assert isinstance(spec := specs[0], hopline.Spec)
    assert (spec.kind, spec.shape, spec.dtype) == ("audio", (spec.channels,), "float32")
    assert spec.rate >= 8000

    event = hopline.Event("partial", 1.0, 2.0, "some words", settled=4)
    assert (event.type, event.start, event.end) == ("partial", 1, 2)
    assert event.text[: event.settled] == "some"

    with hopline.load("copy").open_pool(slots=3, rate=16000, realtime=False) as pool:
        stream = pool.open()
        assert (pool.capacity, stream.delay, stream.bad_samples) == (3, 0, 0)

    stream = hopline.streamify(own_model("Recurrent"), torch.zeros(1, 1, 320), hop=32)
    assert stream(torch.zeros(1, 1, 320)).shape[-1] == 320 - stream.delay


def test_the_causal_transformer_keeps_its_place_and_arguments():
    from hopline.models.transformer import CausalTransformer

    model = CausalTransformer(width=8, heads=2, layers=1, window=4)
    assert model(torch.randn(1, 9, 8)).shape == (1, 9, 8)


@pytest.mark.long
def test_a_plug_in_registers_its_node_under_the_documented_group(tmp_path):
    (package := tmp_path / "effects-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: effects\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[hopline.nodes]\ndrive = own:Drive\n")
    path = [str(tmp_path), str(FOLDER), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    assert "Soft clipping" in hopline_command("nodes", "drive", env=environment).stdout
