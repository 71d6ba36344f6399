"""What the commands print. Messages go to stderr, so that stdout can carry audio or JSON."""

from __future__ import annotations

import logging
import re
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from hopline.errors import HoplineWarning
from hopline.media import targets
from hopline.tools.exits import stop_if_terminated
from hopline.tools.flags import with_flags

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table

Item = TypeVar("Item")


def say(message: str) -> None:
    print(with_flags(message), file=sys.stderr, flush=True)


def as_typed(words: Sequence[str], program: str = "hopline") -> str:
    """A command with these arguments, quoted for this system's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([program, *words])


class _WithoutSecrets:
    """A text stream that shortens the given URLs wherever they are written."""

    def __init__(self, stream: TextIO, urls: Iterable[str]) -> None:
        self._stream, self._urls = stream, sorted(urls, key=len, reverse=True)

    def write(self, text: str) -> int:
        for url in self._urls:
            text = text.replace(url, targets.shown_url(url))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def hide_secrets_in(arguments: Sequence[str]) -> None:
    """Hopline's own messages shorten URLs. This is for the rest: usage errors and tracebacks."""
    found = (re.search(r"[a-zA-Z]+://.+", argument) for argument in arguments)
    if urls := [match[0] for match in found if match]:
        sys.stderr = _WithoutSecrets(sys.stderr, urls)


class _Say(logging.Handler):
    """Prints the library's log as the command's own messages."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_notices() -> None:
    """Progress notes and warnings, without Python's file names and source lines."""
    log = logging.getLogger("hopline")
    log.handlers, log.propagate = [_Say()], False
    log.setLevel(logging.INFO)

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        say(f"warning: {message}" + ("." if issubclass(category, HoplineWarning) else ""))

    warnings.showwarning = show


def table(*columns: str, right: tuple[str, ...] = ()) -> Table:
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold")
    for name in columns:
        result.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return result


def show(*renderables: Any) -> None:
    """Names are shown as they are, never read as markup."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 160
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for renderable in renderables:
        console.print(renderable)


def is_terminal() -> bool:
    from rich.console import Console

    return Console(stderr=True).is_terminal


@contextmanager
def progress() -> Iterator[Callable[[str, float, float | None], None]]:
    """Gives a function of a label, the work done and all the work. Its first call shows a bar.

    All long work calls it often, so it is also where a SIGTERM that was dropped takes effect.
    """
    bar = _progress_bar()
    task = bar.add_task("", total=None)
    with ExitStack() as showing:

        def show(label: str, done: float, total: float | None) -> None:
            stop_if_terminated()
            if bar.disable:
                return
            bar.update(task, description=label, completed=done, total=total)
            if not bar.live.is_started:
                showing.enter_context(bar)

        yield show


@contextmanager
def tracking(items: Iterable[Item], label: str) -> Iterator[Iterator[Item]]:
    """Gives the same items, and shows the progress through them."""
    total = len(items) if isinstance(items, Sized) else None
    with progress() as show:

        def tracked() -> Iterator[Item]:
            show(label, 0, total)
            for done, item in enumerate(items, 1):
                yield item
                show(label, done, total)

        yield tracked()


def _progress_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
