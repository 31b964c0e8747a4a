"""Showing progress on standard error: one live line on a terminal, plain lines in a log."""

from __future__ import annotations

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from graphport._cli.journal import Journal
from graphport._progress import Observer

_LONG_STAGES = (
    "load ",
    "export",
    "pass",
    "postprocess",
    "calibrate",
    "budget",
    "compile",
    "verify ",
    "run",
    "eval",
    "import",
    "locate",
)
_SECONDS_BETWEEN_LINES = 5


class ProgressDisplay(Observer):
    def __init__(self, console: Console, journal: Journal) -> None:
        self._console = console
        self._journal = journal
        self._stages: list[str] = []
        self._shown: set[str] = set()
        self._last_line = time.monotonic()
        self._stopped = False
        self._live = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
        )
        self._task = self._live.add_task("", total=None, count="")

    def stage_started(self, name: str) -> None:
        self._stages.append(name)
        self._journal.write("stage", name)
        if self._stopped or not name.startswith(_LONG_STAGES):
            return
        if self._console.is_terminal:
            self._live.update(self._task, description=name)
            self._live.start()
        elif name not in self._shown:
            self._shown.add(name)
            self._console.print(f"{name} ...")

    def stage_ended(self, name: str) -> None:
        self._stages.pop()
        if self._stages:
            self._journal.write("stage", self._stages[-1])

    def advanced(self, done: int, total: int) -> None:
        self._live.update(self._task, completed=done, total=total, count=f"{done}/{total}")
        now = time.monotonic()
        if done == 0:
            self._last_line = now
        elif not self._console.is_terminal and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._console.print(f"  {done}/{total}")

    def say(self, text: str) -> None:
        self._console.print(text)

    def noted(self, text: str) -> None:
        self._console.print(Text.assemble(("note: ", "yellow"), text))

    def loading_plugin(self, name: str | None) -> None:
        self._journal.write("plugin", name)

    def works_on(self, target: str) -> None:
        self._journal.write("target", target)

    def stop(self) -> None:
        """Take the live line away for good, since a report is about to be printed."""
        self._stopped = True
        if self._live.live.is_started:
            self._live.stop()
