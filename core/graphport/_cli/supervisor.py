"""Runs the command in one worker process, so that a crash in native code gets an explanation.

The supervisor imports no plugin and no library, which keeps its cost to one bare interpreter.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from graphport._cli.journal import error_json, read_journal
from graphport._errors import GraphportError
from graphport._lifeline import CRASHED_PLUGINS, ending, python_command
from graphport._progress import explain
from graphport._scratch.workspace import scratch_folder, sweep

_SECONDS_TO_CLEAN_UP = 3


class _Stopped(BaseException):
    pass


def supervise(program: str, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        worker, stopped_by, state = _run_worker(program, arguments)
    except OSError as problem:
        print(f"error: start: {explain(problem)}", file=sys.stderr)
        return GraphportError.exit_status
    except KeyboardInterrupt:  # before the handlers stand
        return 128 + signal.SIGINT
    if "status" in state and not stopped_by:
        return int(state["status"])
    crashed = json.loads(os.environ.get(CRASHED_PLUGINS, "{}"))
    if state.get("plugin") not in (None, *crashed) and not stopped_by:
        crashed[state["plugin"]] = ending(worker.returncode)
        os.environ[CRASHED_PLUGINS] = json.dumps(crashed)
        return supervise(program, arguments)

    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the progress line may have hidden the cursor
    if stopped_by:
        print("Stopped.", file=sys.stderr)
        return 128 + stopped_by
    error = _crash(worker.returncode)
    error.stage = state.get("stage") or "start"
    print(f"error: {error}", file=sys.stderr)
    if "--json" in arguments and not state.get("printed"):
        print(json.dumps(error_json(error)))
    return error.exit_status


def _run_worker(
    program: str, arguments: Sequence[str]
) -> tuple[subprocess.Popen[bytes], int | None, dict[str, Any]]:
    """The ended process, the signal that stopped it, and what it wrote down."""
    with scratch_folder() as folder, (folder / "journal").open("w+b") as journal:
        # Nothing is written to the pipe. It closes when we die, and the worker sees that.
        command = [*python_command("graphport._cli.worker"), journal.name, program, *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
            stopped_by = _wait(worker)
        state, targets = read_journal(journal)
    for target in targets:
        sweep(target)
    return worker, stopped_by, state


def _wait(worker: subprocess.Popen[bytes]) -> int | None:
    """Wait for the worker. If a signal comes first, end the worker and return the signal."""
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]

    def stop(number: int, frame: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise _Stopped(number)

    try:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup asks
                signal.signal(number, stop)
        worker.wait()
    except _Stopped as stopped:
        worker.terminate()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_SECONDS_TO_CLEAN_UP)
        worker.kill()
        return int(stopped.args[0])
    return None


def _crash(code: int) -> GraphportError:
    how = ending(code)
    fix = "A library crashed in this stage. Run again with --debug to see where."
    if how == "SIGKILL":
        fix = "The system does this when memory runs out. Try a smaller size or batch."
    return GraphportError(f"The worker process ended abruptly ({how}).", fix)
