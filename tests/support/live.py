"""Programs that run beside a test: live runs, and their senders and receivers."""

import contextlib
import subprocess

import psutil

from support.programs import HOPLINE, forked_python
from support.server import wait_until


@contextlib.contextmanager
def started(*command, **options):
    """`process.said` gathers what is read of its messages. It is killed at the end."""
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], **pipes, **options) as process:
        process.said = ""
        try:
            yield process
        finally:
            process.kill()


def hopline_run(*arguments, forked=False, **options):
    """A `forked` run has no imports to pay for, but its process takes no signals."""
    program = [*forked_python(), "-m", "hopline.tools"] if forked else HOPLINE
    return started(*program, "run", *arguments, **options)


def read_until(process, words):
    while words not in process.said:
        process.said += (line := process.stderr.readline())
        assert line, process.said


def ended(process, status, seconds=20):
    """Waits for its end, and gives all that it has said."""
    said = process.said + process.communicate(timeout=seconds)[1]
    assert process.returncode == status and "Traceback" not in said, said
    return said


def await_socket(process):
    """Until it listens, or has a port for its datagrams."""

    def has_one():
        assert process.poll() is None, process.stderr.read()
        return {"LISTEN", "NONE", "ESTABLISHED"} & {x.status for x in sockets()}

    own = psutil.Process(process.pid)
    sockets = getattr(own, "net_connections", None) or own.connections  # renamed in psutil 6
    wait_until(has_one, 30)
