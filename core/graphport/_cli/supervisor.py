"""Runs the command in one worker process, so that a crash in native code gets an explanation.

The supervisor imports no plugin and no library, which keeps its cost to one bare interpreter.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphport._support.atomic import sweep
from graphport._support.messages import GraphportError, explain
from graphport._support.process import CRASHED_PLUGINS, ending, python_command, spawn

_SECONDS_TO_CLEAN_UP = 3


class _Stopped(BaseException):
    pass


def supervise(program: str, arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        code, stopped_by, state = _run_worker(program, arguments)
    except OSError as problem:
        print(f"error: start: {explain(problem)}", file=sys.stderr)
        return GraphportError.exit_status
    except KeyboardInterrupt:  # before the handlers stand
        return 128 + signal.SIGINT
    if "status" in state and not stopped_by:
        return int(state["status"])
    crashed = json.loads(os.environ.get(CRASHED_PLUGINS, "{}"))
    if state.get("plugin") not in (None, *crashed) and not stopped_by:
        crashed[state["plugin"]] = ending(code)
        os.environ[CRASHED_PLUGINS] = json.dumps(crashed)
        return supervise(program, arguments)

    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the progress line may have hidden the cursor
    if stopped_by:
        print("Stopped.", file=sys.stderr)
        return 128 + stopped_by
    error = _crash(code)
    error.stage = state.get("stage") or "start"
    print(f"error: {error}", file=sys.stderr)
    if "--json" in arguments and not state.get("printed"):
        print(json.dumps(error.to_json()))
    return error.exit_status


def _run_worker(program: str, arguments: Sequence[str]) -> tuple[int, int | None, dict[str, Any]]:
    """The worker's exit code, the signal that stopped it, and what it wrote down."""
    command = [*python_command("graphport._cli.worker"), program, *arguments]
    with tempfile.TemporaryFile() as journal:
        with spawn(command, stdin=journal) as worker:  # the one way to pass a file on every system
            stopped_by = _wait(worker)
        journal.seek(0)
        entries = [json.loads(line) for line in journal if line.endswith(b"\n")]
    for target in {value for key, value in entries if key == "target"}:
        sweep(Path(target))
    return worker.returncode, stopped_by, dict(entries)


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
