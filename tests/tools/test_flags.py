import re

import pytest

import hopline
from hopline.tools import LiveRun
from hopline.tools.flags import with_flags

from support.programs import ROOT, hopline_command


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Pass force=True to replace it.", "Pass --force to replace it."),
        ("Mix it, or pass allow_loss='layout'.", "Mix it, or pass --allow-loss layout."),
        ("Remove the bit_rate option.", "Remove --bit-rate."),
        ("Try the setting hop=20ms.", "Try --set hop=20ms."),
        ('Write input="far=it\'s.wav".', "Write -i far=it's.wav."),
        ("force=True.wav and a/force=True exist.", "force=True.wav and a/force=True exist."),
    ],
)
def test_arguments_become_flags_and_file_names_stay(message, shown):
    assert with_flags(message) == shown


def test_python_hears_of_an_argument_where_the_command_line_hears_of_a_flag():
    with pytest.raises(hopline.HoplineError, match=r"Add output='FILE'\.$"):
        LiveRun(hopline.load("copy"), "mic", [])
    assert "Add -o FILE." in hopline_command("run", "copy", "-i", "mic", status=2).stderr


def test_the_layers_that_run_graphs_name_no_flag():
    folders = (ROOT / "pipeline" / name for name in ("run", "live", "media"))
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        text = path.read_text("utf-8").replace("ray start --head", "")
        assert not re.findall(r"[ \"`](?:--[a-z][a-z-]+|-[io] )", text), path
