"""The core's own options for ``bench`` and ``tune``."""

from __future__ import annotations

from graphport.plugin._options import Options, option


class BenchOptions(Options):
    commands = ("bench",)

    runs: int | None = option(
        None,
        "Calls to time. Default: as many as take 2 seconds, from 20 to 1000.",
        metavar="N",
        ge=1,
    )
    warmup: int = option(
        5, "Fewest calls before those. Each input is used once at least.", metavar="N", ge=0
    )
    batch: int | None = option(
        None, "Inputs in each call. Default: the bundle's smallest batch.", metavar="N", ge=1
    )


class TuneOptions(Options):
    commands = ("tune",)

    threads: int | None = option(
        None, "Number of CPU threads to tune for, and later to run with.", metavar="N", ge=1
    )
    time_limit: float = option(
        900, "Time after which the fastest checked candidate is taken.", metavar="SECONDS", gt=0
    )
