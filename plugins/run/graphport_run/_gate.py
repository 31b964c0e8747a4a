"""Holding the metrics of ``eval`` to --at-least and --at-most."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from graphport import VerificationError
from graphport.plugin import Request, RequestError
from graphport_run._plugin import GateOptions


class Limit(NamedTuple):
    flag: str
    metric: str
    points: float


def read_limits(request: Request) -> list[Limit]:
    given = request.read(GateOptions)
    texts = {"--at-least": given.at_least, "--at-most": given.at_most}
    return [_limit(flag, text) for flag in texts for text in texts[flag]]


def require_limits(limits: Sequence[Limit], metrics: Mapping[str, float]) -> None:
    names, missed = {name.casefold(): name for name in metrics}, []
    for flag, asked, points in limits:
        if (name := names.get(asked.casefold())) is None:
            fix = f"Name one of: {', '.join(metrics)}."
            raise RequestError(f"{flag} names {asked}, which is not measured here.", fix)
        value, is_floor = metrics[name], flag == "--at-least"
        if not (value >= points if is_floor else value <= points):  # which NaN fails too
            missed.append(f"{name} is {value:.4g}, {'below' if is_floor else 'above'} {points:g}")
    if missed:
        raise VerificationError(f"{'; '.join(missed)}.", "Do not deploy this bundle.")


def _limit(flag: str, text: str) -> Limit:
    name, _, number = text.rpartition("=")
    with suppress(ValueError):
        if name.strip() and math.isfinite(points := float(number)):
            return Limit(flag, name.strip(), points)
    raise RequestError(f"{flag} {text} is not a metric and a number.", "Write it as AP=30.")
