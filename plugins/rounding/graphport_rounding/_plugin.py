"""Declares the tolerance policy."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import TolerancePolicy, deferred, hookimpl

GRAPHPORT_API = 1


@hookimpl
def graphport_tolerance_policies() -> Iterator[TolerancePolicy]:
    yield TolerancePolicy(
        name="rounding",
        summary="three times what noise of the size of rounding errors does to the source",
        start=deferred("graphport_rounding._limits:start"),
    )
