"""The `hopline` command. Exit status: 0 done, 1 failed while running, 2 bad input or usage."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Collection
from typing import Annotated, Any

import typer

from hopline.errors import HoplineError, RunError
from hopline.tools import console, exits
from hopline.tools.commands import (
    bench,
    catalogue,
    check,
    demo,
    demo_mic,
    demo_webcam,
    evaluate,
    export,
    options,
    plan,
    run,
    serve,
    system,
    train,
)

_BAD_USAGE = 2

app = typer.Typer(
    help="Run offline PyTorch audio and video models live: same output, known latency, faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Any] = {
    "run": run.run,
    "serve": serve.serve,
    "plan": plan.plan,
    "check": check.check,
    "graphs": catalogue.graphs,
    "nodes": catalogue.nodes,
    "devices": system.devices,
    "doctor": system.doctor,
    "train": train.train,
    "compress": train.compress,
    "eval": evaluate.evaluate,
    "bench": bench.bench,
    "export": export.export,
}
_DEMOS: dict[str, Any] = {"mic": demo_mic.mic, "webcam": demo_webcam.webcam}


def _summary(command: Any) -> str:
    """For the list of commands, where Typer would cut it off at the end of the line."""
    return (inspect.getdoc(command) or "").partition("\n\n")[0]


_demos = typer.Typer(callback=demo.demo, invoke_without_command=True)
for _group, _commands in ((app, _COMMANDS), (_demos, _DEMOS)):
    for _name, _command in _commands.items():
        _group.command(_name, short_help=_summary(_command))(_command)
app.add_typer(_demos, name="demo", short_help=_summary(demo.demo))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hopline {version('hopline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    console.show_notices()


def _propose_a_command(misplaced: Collection[str] = ()) -> None:
    from hopline.tools import guesses

    commands = typer.main.get_group(app).commands
    if meant := guesses.corrected(sys.argv[1:], commands, misplaced):
        print(f"Try:  {meant}", file=sys.stderr)


def _run_command() -> int:
    try:
        app(prog_name="hopline")
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        if ending.code == _BAD_USAGE:
            _propose_a_command()
        return ending.code
    except Exception as error:
        if os.environ.get("HOPLINE_DEBUG"):
            traceback.print_exc()
        elif isinstance(error, HoplineError):
            console.say(str(error))
        else:
            console.say(f"{type(error).__name__}: {error}\nSet HOPLINE_DEBUG=1 for the traceback.")
        if isinstance(error, RunError) or not isinstance(error, HoplineError):
            return 1
        _propose_a_command(error.flags if isinstance(error, options.MisplacedOptions) else ())
        return _BAD_USAGE
    return 0


def main() -> None:
    console.hide_secrets_in(sys.argv[1:])
    exits.run_and_exit(_run_command)
