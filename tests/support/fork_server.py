"""Starts Python programs as forks of a process that has already imported torch and Hopline.

Those imports take seconds, and the tests start hundreds of programs. A fork is still a process of
its own, with the caller's arguments, folder, environment and standard streams. It does not get
the caller's signals or resource limits, and it ends after its exit handlers, with no teardown.

    fork_server.py serve DESCRIPTOR           the server on this socket, until its stdin is closed
    fork_server.py python SOCKET ARGUMENT...  stands for `python ARGUMENT...`
"""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types

PRELOADED = (
    "hopline.tools.cli",
    "hopline.tools.guesses",
    "hopline.run.files",
    "hopline.run.live",
    "hopline.nodes.levels",
    "hopline.run.folders.run",
    "hopline.plan.composite",
    "hopline.backends.cpu.executor",
    "rich.progress",
)
# Python and the preloaded libraries read these only once. With other values, a fork would be wrong.
READ_AT_START = (
    *("PYTHON", "LD_PRELOAD", "LANG", "LC_", "TMPDIR"),
    *("OMP_", "MKL_", "OPENBLAS_", "CUDA_"),
)
POLL_SECONDS = 0.01
DECLINED = b"declined"


def start_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def stand_in_for_python(address, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(marshal.dumps((arguments, os.path.realpath("."), dict(os.environ))))
        reply = connection.recv(64)
    if reply == DECLINED:
        os.execv(sys.executable, [sys.executable, *arguments])
    if (status := int(reply)) < 0:  # a signal ended the program
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener):
    """Returns only in a fork, with the arguments that it must run."""
    own_variables = start_variables(os.environ)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection would make each fork copy all that was imported
    gc.enable()
    forks = {}
    while True:
        watched = [sys.stdin, listener, *forks]
        ready, _, _ = select.select(watched, [], [], POLL_SECONDS if forks else None)
        report_endings(forks, abandoned=ready)
        if sys.stdin in ready:
            report_endings(forks, abandoned=watched)
            os._exit(0)
        if listener not in ready:
            continue
        connection, _ = listener.accept()
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        with connection.makefile("rb") as request:
            arguments, folder, environment = marshal.load(request)
        if start_variables(environment) != own_variables:
            with connection:
                connection.sendall(DECLINED)
        elif pid := os.fork():
            forks[connection] = pid
        else:
            for each in (listener, connection, *forks):
                each.close()
            take_over(streams, folder, environment)
            return arguments
        for stream in streams:
            os.close(stream)


def report_endings(forks, abandoned):
    """Tells each caller the status of a fork that has ended. One whose caller is gone is killed."""
    for connection, pid in list(forks.items()):
        if connection in abandoned:
            os.kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del forks[connection]
            with connection, contextlib.suppress(OSError):
                connection.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def take_over(streams, folder, environment):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Python's own stream objects remember whether they had a file, a pipe or a terminal.
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


def run_as_python(arguments):
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(compile(code, "<string>", "exec"), vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, os.path.realpath("."))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, os.path.split(os.path.realpath(script))[0])
            runpy.run_path(script, run_name="__main__")


def serve_and_run(listener):
    status = None

    @atexit.register  # first, so that it runs after all other handlers
    def skip_teardown():
        """Taking torch's modules apart costs more than most programs' own work."""
        if status is not None:
            for stream in (sys.stdout, sys.stderr):
                try:
                    if not stream.closed:
                        stream.flush()
                except OSError:
                    os._exit(120)  # as Python does when its last output is lost
            os._exit(status)

    try:
        run_as_python(serve(listener))
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, int):
            status = ending.code
        raise


if __name__ == "__main__":
    if sys.argv[1] == "python":
        stand_in_for_python(sys.argv[2], sys.argv[3:])
    else:
        serve_and_run(socket.socket(fileno=int(sys.argv[2])))
