"""Runs the command line in this process, which saves importing torch again."""

from unittest import mock

from typer.testing import CliRunner

from hopline.tools.cli import app


def invoke(*words, **options):
    """Errors are raised, not printed."""
    with mock.patch("hopline.tools.console.show_notices"):
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    assert done.exit_code == 0, done.output
    return done
