"""Runs the command line in this process, which saves importing torch again."""

from unittest import mock

import torch
from typer.testing import CliRunner

from hopline.tools.cli import app


def invoke(*words, **options):
    """Errors are raised, not printed. What a command sets for its whole process is undone."""
    try:
        with mock.patch("hopline.tools.console.show_notices"), mock.patch("gc.freeze"):
            done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    finally:
        torch.set_flush_denormal(False)
    assert done.exit_code == 0, done.output
    return done
