"""The two output streams: reports on standard output, progress and errors on standard error."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from graphport._api.stages import Reporter
from graphport._bundle.bundle import Bundle
from graphport._discovery import load_plugins
from graphport._support.messages import GraphportError, Observer

_WIDTH_OF_A_FILE = 160
_SECONDS_BETWEEN_LINES = 5
_STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow"}


class Terminal(Observer):
    """The ``Shell`` of commands. Progress is one live line on a terminal, and lines in a log."""

    def __init__(
        self, program: str, stream: TextIO, as_json: bool, record: Callable[[str, object], None]
    ) -> None:
        self.program, self.stream, self.as_json, self._record = program, stream, as_json, record
        self._errors = _console(None, soft_wrap=True)
        self._reports = _console(None if as_json else stream, soft_wrap=False)
        self._stages: list[str] = []
        self._shown: set[str] = set()
        self._last_line = time.monotonic()
        self._stopped = self._json_started = False
        name = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), name, BarColumn(), TextColumn("{task.fields[count]}")
        self._live = Progress(*columns, TimeElapsedColumn(), console=self._errors, transient=True)
        self._task = self._live.add_task("", total=None, count="")

    def print(self, text: str | Text) -> None:
        """A line that is never wrapped, so that it can be copied."""
        self._make_room()
        self._reports.print(text, soft_wrap=True)

    def table(self, title: str, rows: Iterable[Sequence[str]], **styles: str) -> None:
        rows, styles = list(rows), _STYLES | styles
        table = Table.grid(padding=(0, 2))
        for column in range(max(map(len, rows), default=0), 0, -1):
            table.add_column(no_wrap=column > 1, overflow="fold")  # only the last may wrap
        for first, *others in rows:
            table.add_row(Text(first, styles.get(first, "")), *others)
        self.print(Text(title, "bold"))
        for line in self._reports.render_lines(Padding(table, (0, 0, 0, 2)), pad=False):
            text = Text.assemble(*((part.text, part.style or "") for part in line))
            text.rstrip()
            self.print(text)

    def json(self, value: Any) -> None:
        if not isinstance(value, Iterator):
            self._write_json(json.dumps(value, indent=2) + "\n")
            return
        self._write_json("[")
        try:
            for index, each in enumerate(value):
                self._write_json(("," if index else "") + "\n" + json.dumps(each))
        finally:  # the list is closed even if making it fails
            self._write_json("\n]\n")

    def report(self, bundle: Bundle) -> None:
        self.stop_progress()
        if self.as_json:
            self.json(bundle.to_json())
        elif summaries := [r.summarize for r in load_plugins().all(Reporter) if r.summarize]:
            for summarize in summaries:
                summarize(self, bundle)
        else:
            self.print(f"Wrote {bundle.path}. {bundle.verdict}.")

    def error(self, error: GraphportError) -> None:
        self._errors.print(Text.assemble(("error: ", "bold red"), str(error)))
        if self.as_json and not self._json_started:
            self.json(error.to_json())

    def stage_started(self, label: str, slow: bool) -> None:
        self._stages.append(label)
        self.record("stage", label)
        if self._stopped or not slow:
            return
        if self._errors.is_terminal:
            self._live.update(self._task, description=label)
            self._live.start()
        elif label not in self._shown:
            self._shown.add(label)
            self._errors.print(f"{label} ...")

    def stage_ended(self) -> None:
        self._stages.pop()
        if self._stages:
            self.record("stage", self._stages[-1])

    def advanced(self, done: int, total: int) -> None:
        self._live.update(self._task, completed=done, total=total, count=f"{done}/{total}")
        now = time.monotonic()
        if done == 0:
            self._last_line = now
        elif not self._errors.is_terminal and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._errors.print(f"  {done}/{total}")

    def noted(self, text: str) -> None:
        self._errors.print(Text.assemble(("note: ", "yellow"), text))

    def record(self, key: str, value: object) -> None:
        self._record(key, value)

    def stop_progress(self) -> None:
        """Take the live line away for good, since a report is about to be printed."""
        self._stopped = True
        if self._live.live.is_started:
            self._live.stop()

    def _write_json(self, text: str) -> None:
        self._make_room()
        if not self._json_started:
            self._json_started = True
            self.record("printed", True)
        self.stream.write(text)
        self.stream.flush()

    def _make_room(self) -> None:
        if self.stream.isatty():
            self.stop_progress()


class _PipeConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit, which looks like a crash


def _console(stream: TextIO | None, *, soft_wrap: bool) -> Console:
    # No markup or emoji codes: labels and file names are the user's text.
    console = _PipeConsole(
        file=stream, stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=soft_wrap
    )
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    return console
