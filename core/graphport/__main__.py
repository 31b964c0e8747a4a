"""The supervisor, which ``convert``, ``graphport`` and ``python -m graphport`` start.

It runs the command in a worker process, so that a crash in native code gets an explanation. It
imports no plugin and no library, which keeps its cost to one bare interpreter.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphport._support.atomic import sweep
from graphport._support.install import shell_line
from graphport._support.messages import GraphportError, explain
from graphport._support.process import CRASHED_PLUGINS, ending, python_command, spawn

_SECONDS_TO_CLEAN_UP = 3


class _Stopped(BaseException):
    pass


def main() -> None:
    """Run the command line, and exit with its status."""
    sys.exit(_supervise(_typed_name(), sys.argv[1:]))


def _typed_name() -> str:
    """What to call this program in hints. A bare ``convert`` may be another program."""
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        return f"{_shortest(Path(sys.orig_argv[0]))} -m graphport"
    return _shortest(script)


def _shortest(program: Path) -> str:
    found = shutil.which(program.name)
    on_path = found is not None and Path(found).parent == program.absolute().parent
    if on_path or not program.parent.parts:
        return program.name.removesuffix(".exe")
    return shell_line([os.fspath(program)])


def _supervise(program: str, arguments: Sequence[str]) -> int:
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
        return _supervise(program, arguments)

    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the progress line may have hidden the cursor
    if stopped_by:
        print("Stopped.", file=sys.stderr)
        return 128 + stopped_by
    fix = "A library crashed in this stage. Run again with --debug to see where."
    if ending(code) == "SIGKILL":
        fix = "The system does this when memory runs out. Try a smaller size or batch."
    error = GraphportError(f"The worker process ended abruptly ({ending(code)}).", fix)
    error.stage = state.get("stage") or "start"
    print(f"error: {error}", file=sys.stderr)
    if "--json" in arguments and not state.get("printed"):
        print(json.dumps(error.to_json()))
    return error.exit_status


def _run_worker(program: str, arguments: Sequence[str]) -> tuple[int, int | None, dict[str, Any]]:
    """The worker's exit code, the signal that stopped it, and what it wrote down."""
    command = [*python_command("graphport._cli.worker"), program, *arguments]
    # With huge pages, a network's large tensors cost far fewer page faults.
    env = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    with tempfile.TemporaryFile() as journal:
        # Standard input is the one way to pass a file on every system.
        with spawn(command, stdin=journal, env=env) as worker:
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


if __name__ == "__main__":
    main()
