"""The process that does the work. It ends when its supervisor does."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from graphport._cli.journal import Journal
from graphport._lifeline import end_with_parent
from graphport._progress import explain, observer

#: At the usual 10, importing a framework sets off a dozen of them, which find nothing.
_BETWEEN_FULL_COLLECTIONS = 300


def main() -> None:
    finished: list[int] = []
    atexit.register(_leave, finished)  # the first to be registered is the last to run
    finished.append(_work())


def _leave(finished: list[int]) -> None:
    """Skip Python's clean-up: taking a framework's modules apart costs another second."""
    for status in finished:
        with suppress(OSError, ValueError):
            sys.stderr.flush()
        os._exit(status)


def _work() -> int:
    journal_path, program, *arguments = sys.argv[1:]
    journal = Journal(Path(journal_path))
    end_with_parent()
    gc.set_threshold(*gc.get_threshold()[:2], _BETWEEN_FULL_COLLECTIONS)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        status = _run(program, arguments, journal)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    journal.write("status", status)
    return status


def _run(program: str, arguments: list[str], journal: Journal) -> int:
    gc.disable()  # modules are no garbage, and searching them takes a twentieth of a short command
    from graphport._cli.app import dispatch
    from graphport._cli.terminal import Terminal

    gc.freeze()
    gc.enable()
    debug = "--debug" in arguments
    if debug:
        faulthandler.enable()
    terminal = Terminal(
        program, _reserve_stdout(), journal, as_json="--json" in arguments, debug=debug
    )
    observer.set(terminal.progress)
    try:
        status = dispatch([w for w in arguments if w not in ("--debug", "--json")], terminal)
        terminal.stream.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), terminal.stream.fileno())
        return 1
    except Exception as caught:
        terminal.progress.stop()
        if debug:
            traceback.print_exc()
        error = explain(caught)
        terminal.error(error)
        return error.exit_status
    finally:
        terminal.progress.stop()


def _reserve_stdout() -> TextIO:
    """Keep standard output for reports. What libraries print, natively too, goes to stderr."""
    reports = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reports


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt
