"""Declares ``bench`` and ``tune``, with their options."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Argument, Command, Options, deferred, hookimpl, option

GRAPHPORT_API = 1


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


@hookimpl
def graphport_commands() -> Iterator[Command]:
    inputs = "Files, or folders of them. Default: built-in examples."
    yield Command(
        name="bench",
        summary="Time each backend of a bundle, or an ONNX file.",
        options=(BenchOptions,),
        inherits="load",
        arguments=(
            Argument("source", "A bundle, or a source to convert for the purpose."),
            Argument("inputs", inputs, required=False, many=True),
        ),
        main=deferred("graphport_tune._bench:main"),
    )
    output = "Folder to write. Default: the source's name with -bundle."
    yield Command(
        name="tune",
        summary="Write the bundle that is fastest on this machine and keeps the accuracy budget.",
        options=(TuneOptions,),
        inherits="convert",
        arguments=(
            Argument(
                "source", "A checkpoint, an ONNX file, a bundle, or a name that a loader knows."
            ),
            Argument("output", output, ("--output", "-o"), "DIR", required=False),
        ),
        main=deferred("graphport_tune._tune:main"),
        function="graphport_tune._tune:tune",
    )
