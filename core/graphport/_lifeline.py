"""Ending a child process with its parent, and saying how one has ended."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress

#: Tells a process of the plugins whose import has ended an earlier one, and how: JSON, by name.
CRASHED_PLUGINS = "_GRAPHPORT_CRASHED_PLUGINS"
_PR_SET_PDEATHSIG = 1


def python_command(module: str) -> list[str]:
    """Runs the module's ``main``, with the current folder off the path: it is the user's."""
    start = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
    return [sys.executable, "-c", start]


def end_with_parent() -> None:
    """Standard input must be a pipe that the parent holds open and never writes to."""
    if sys.platform == "linux":  # works even while native code holds the interpreter's lock
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that nothing else waits on the pipe

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def ending(code: int) -> str:
    """A signal's name, or the exit status."""
    with suppress(ValueError):
        if code < 0:
            return signal.Signals(-code).name
    return f"exit status {code}"
