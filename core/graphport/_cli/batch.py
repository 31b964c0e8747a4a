"""The ``batch`` command."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from rich.text import Text

from graphport._batch.job import Outcome, RecipeJob
from graphport._batch.run import Batch
from graphport._cli.journal import error_json
from graphport._cli.reports import Row, show_rows, status_text
from graphport._cli.terminal import Terminal
from graphport._registry import Registry


def batch(terminal: Terminal, registry: Registry, /, recipe: str, **options: Any) -> int:
    work = Batch(registry, Path(recipe), options)
    outcomes: dict[RecipeJob, Outcome] = {}
    for job, outcome in work.outcomes():
        outcomes[job] = outcome
        if outcome.seconds or outcome.error:
            terminal.progress.say(f"{len(outcomes)}/{len(work.jobs)} {outcome.status}: {job.name}")
    ordered = [(job, outcomes[job]) for job in work.jobs]
    counts = Counter(outcome.status for _, outcome in ordered)
    if terminal.as_json:
        terminal.json([_as_json(job, outcome) for job, outcome in ordered])
    else:
        title = ", ".join(f"{count} {status}" for status, count in counts.items())
        show_rows(terminal, f"Jobs: {title}", [_row(job, outcome) for job, outcome in ordered])
    return int("failed" in counts)


def _row(job: RecipeJob, outcome: Outcome) -> Row:
    time = "done before" if outcome.skipped else f"{outcome.seconds:.0f} s" * bool(outcome.seconds)
    why = str(outcome.error or outcome.detail)
    what = Text.assemble(f"{job.name}  ", (f"from {job.source}", "dim"), f"\n{why}" * bool(why))
    return status_text(outcome.status), time, what


def _as_json(job: RecipeJob, outcome: Outcome) -> dict[str, Any]:
    return {
        "source": job.source,
        "output": str(job.output),
        "options": job.options,
        "gpu": job.needs_gpu,
        "status": outcome.status,
        "skipped": outcome.skipped,
        "seconds": round(outcome.seconds, 1),
        **(error_json(outcome.error) if outcome.error else {}),
    }
