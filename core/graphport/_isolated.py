"""Calling a function in a process of its own, which may crash, hang or keep memory."""

from __future__ import annotations

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from graphport._errors import GraphportError
from graphport._lifeline import end_with_parent, ending, python_command
from graphport._progress import collect_notes, explain
from graphport._scratch.workspace import scratch_folder

T = TypeVar("T")


class OutOfTimeError(GraphportError):
    pass


def isolated(call: Callable[[], T], seconds: float | None = None) -> tuple[T, list[str]]:
    """What the call returns, and its notes. What it raises is raised here."""
    with scratch_folder() as folder:
        task, answer, log = (Path(folder, name) for name in ("task", "answer", "log"))
        task.write_bytes(pickle.dumps(sys.path) + pickle.dumps(call))
        command = [*python_command(__name__), str(task), str(answer)]
        with (
            log.open("wb") as sink,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sink, stderr=sink) as child,
        ):
            try:
                child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise OutOfTimeError("The time limit was reached.") from None
            finally:
                child.kill()
        if child.returncode or not answer.exists():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise GraphportError(
                f"Its process ended abruptly ({ending(child.returncode)}). {last[:200]}".strip(),
                "A library crashed, or memory ran out.",
            )
        outcome, notes = pickle.loads(answer.read_bytes())
    if isinstance(outcome, GraphportError):
        raise outcome
    return outcome, notes


def main() -> None:
    end_with_parent()
    logging.getLogger("graphport").disabled = True  # the notes go back with the answer
    task, answer = map(Path, sys.argv[1:])
    with task.open("rb") as file, collect_notes() as notes:
        sys.path[:] = pickle.load(file)
        try:
            outcome = pickle.load(file)()
        except Exception as error:
            outcome = explain(error)
    answer.write_bytes(pickle.dumps((outcome, notes)))
    os._exit(0)  # unloading large libraries takes long
