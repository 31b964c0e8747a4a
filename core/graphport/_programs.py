"""Running another program, which must not outlive us."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

# Its input closes when we are done, or dead. It then ends the program and all that that started.
_WATCHER = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"


def run_program(command: Sequence[str], folder: Path, log: IO[bytes]) -> int:
    """Run a compiler or the like in a folder, and return its exit status.

    It ends when this process does, however that ends; on Windows, not if that is killed.
    """
    quiet, own_group = subprocess.DEVNULL, sys.platform != "win32"
    with ExitStack() as stack:
        program = subprocess.Popen(
            command, cwd=folder, stdin=quiet, stdout=log, stderr=log, start_new_session=own_group
        )
        stack.enter_context(program)
        stack.callback(program.kill)
        if own_group:
            watcher = [sys.executable, "-I", "-S", "-c", _WATCHER, str(program.pid)]
            stack.enter_context(
                subprocess.Popen(
                    watcher,
                    stdin=subprocess.PIPE,
                    stdout=quiet,
                    stderr=quiet,
                    start_new_session=True,
                )
            )
        return program.wait()
