"""Reduced precision: the records that make it, and what a task measures of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from graphport.plugin._options import Options, option
from graphport.plugin._records import Record

__all__ = ["Meter", "Reducer"]


class BudgetOptions(Options):
    """The core's own options for the accuracy budget."""

    max_drop: float = option(
        1.0, "Points of the task's metric that reduced precision may cost.", metavar="POINTS", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class Reducer(Record):
    """Takes the raw network to the precision that it is named after."""


class Meter(Protocol):
    """Measures what a reduced model has lost."""
