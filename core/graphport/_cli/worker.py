"""The process that does the work, and keeps a journal for its supervisor."""

import atexit
import faulthandler
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, TextIO

from graphport._support import lazy_imports
from graphport._support.messages import explain, observer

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
    program, *arguments = sys.argv[1:]
    record = partial(_record, os.fdopen(os.dup(0), "wb", buffering=0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.set_threshold(*gc.get_threshold()[:2], _BETWEEN_FULL_COLLECTIONS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = run(program, arguments, record)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    record("status", status)
    return status


def run(program: str, arguments: list[str], record: Callable[[str, object], None]) -> int:
    lazy_imports.enable()
    from graphport._cli.app import dispatch
    from graphport._cli.terminal import Terminal

    debug = "--debug" in arguments
    if debug:
        faulthandler.enable()
    terminal = Terminal(program, _reserve_stdout(), "--json" in arguments, record)
    observer.set(terminal)
    try:
        status = dispatch([w for w in arguments if w not in ("--debug", "--json")], terminal)
        terminal.stream.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), terminal.stream.fileno())
        return 1
    except Exception as caught:
        terminal.stop_progress()
        if debug:
            traceback.print_exc()
        error = explain(caught)
        terminal.error(error)
        return error.exit_status
    finally:
        terminal.stop_progress()


def _reserve_stdout() -> TextIO:
    """Keep standard output for reports. What libraries print, natively too, goes to stderr."""
    reports = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reports


def _record(journal: IO[bytes], key: str, value: object) -> None:
    line = json.dumps([key, value]).encode() + b"\n"
    with suppress(OSError):
        if journal.write(line) == len(line):
            return
    # On a full disk, entries that are out of date would blame a plugin that loaded well.
    with suppress(OSError):
        journal.truncate(journal.seek(0))
        journal.write(line)
