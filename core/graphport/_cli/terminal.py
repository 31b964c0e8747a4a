"""The two output streams: reports on standard output, progress and errors on standard error."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from graphport._api.registry import Registry
from graphport._api.stages import Reporter
from graphport._bundle.bundle import Bundle, Verdict
from graphport._support.messages import GraphportError, Observer, VerificationError
from graphport._support.progress import Count

_WIDTH_OF_A_FILE = 160
#: Between the lines of a log. The longer a loop has run, the fewer it gets.
_FEWEST_SECONDS, _MOST_SECONDS = 5, 60
_STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow"}


class Terminal(Observer):
    """The ``Shell`` of commands. Progress is one live line on a terminal, and lines in a log."""

    def __init__(
        self, program: str, stream: TextIO, as_json: bool, record: Callable[[str, object], None]
    ) -> None:
        self.program, self.stream, self.as_json, self._record = program, stream, as_json, record
        self._errors = _console(None, soft_wrap=True)
        self._reports = _console(None if as_json else stream, soft_wrap=False)
        #: The command's plugins, once they are loaded.
        self.registry = Registry(())
        #: The open stages, each with whether it is slow.
        self._stages: list[tuple[str, bool]] = []
        #: The running loops from the outermost in, each with the number of stages around it.
        self._counts: dict[Count, int] = {}
        self._shown: set[str] = set()
        self._label = ""
        self._started = self._last_line = monotonic()
        self.verbose = self._stopped = self._json_started = False
        self._spinner = Spinner("dots", style="green")
        self._live = Live(console=self._errors, transient=True, get_renderable=self._live_line)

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
        lines = self._reports.render_lines(Padding(table, (0, 0, 0, 2)), pad=False)
        for line in lines if rows else ():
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
        elif summaries := [r.summarize for r in self.registry.all(Reporter) if r.summarize]:
            for summarize in summaries:
                summarize(self, bundle)
        else:
            self.print(f"Wrote {bundle.path}. {bundle.verdict}.")

    def error(self, error: GraphportError) -> None:
        if isinstance(error, VerificationError) and error.checks:
            self._reports = _console(None, soft_wrap=False)
            self.table("Checks", Verdict(error.checks).rows())
        self._errors.print(Text.assemble(("error: ", "bold red"), str(error)))
        if self.as_json and not self._json_started:
            self.json(error.to_json())

    def stage_started(self, label: str, slow: bool) -> None:
        self._stages.append((label, slow))
        self.record("stage", label)
        if self._stopped or not slow:
            return
        self._label = label
        if self._errors.is_terminal:
            self._live.start()
        elif label not in self._shown:
            self._shown.add(label)
            self._errors.print(f"{label} ...")

    def stage_ended(self) -> None:
        self._stages.pop()
        # A loop that was left early may not have been told so yet.
        self._counts = {c: depth for c, depth in self._counts.items() if depth <= len(self._stages)}
        self._label = next((label for label, slow in self._stages[::-1] if slow), self._label)
        if self._stages:
            self.record("stage", self._stages[-1][0])

    def advanced(self, count: Count) -> None:
        if count.total < 2:
            return
        self._counts.setdefault(count, len(self._stages))
        now, since = monotonic(), next(iter(self._counts)).started
        pause = min(max((now - since) / 10, _FEWEST_SECONDS), _MOST_SECONDS)
        if not self._errors.is_terminal and now - max(since, self._last_line) > pause:
            self._last_line = now
            self._errors.print(f"  {_progress(list(self._counts))}")

    def count_ended(self, count: Count) -> None:
        self._counts.pop(count, None)

    def noted(self, text: str) -> None:
        self._errors.print(Text.assemble(("note: ", "yellow"), text))

    def record(self, key: str, value: object) -> None:
        self._record(key, value)

    def stop_progress(self) -> None:
        """Take the live line away for good, since a report is about to be printed."""
        self._stopped = True
        if self._live.is_started:
            self._live.stop()

    def _live_line(self) -> Table:
        counts = list(self._counts)  # rich calls this from a thread of its own
        bar = ProgressBar(1 if counts else None, counts[0].share if counts else 0, width=20)
        minutes, seconds = divmod(int(monotonic() - self._started), 60)
        line = Table.grid(padding=(0, 1))
        elapsed = Text(f"{minutes}:{seconds:02}", "yellow")
        line.add_row(self._spinner, Text(self._label), bar, elapsed, Text(_progress(counts)))
        return line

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


def _progress(counts: Sequence[Count]) -> str:
    """The outermost loop holds the others, so its time left is the one that matters."""
    return ", ".join(filter(None, [*map(str, counts), *(c.time_left() for c in counts[:1])]))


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
