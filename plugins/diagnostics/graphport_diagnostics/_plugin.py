"""Declares the reporters, and the commands that describe things."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from graphport.plugin import Argument, Command, Options, Reporter, deferred, hookimpl, option

GRAPHPORT_API = 1


class KeepFailedOptions(Options):
    topic = "general"

    keep_failed: bool = option(
        False, "If verification fails, keep the work in <output>-failed, marked as failed."
    )


class RawSampleOptions(Options):
    topic = "general"

    raw_sample: bool = option(
        False, "Write one sample's inputs and outputs into sample/, as raw binary files."
    )


def _function(target: str) -> Callable[..., Any]:
    return deferred(f"graphport_diagnostics.{target}")


@hookimpl
def graphport_reporters() -> Iterator[Reporter]:
    yield Reporter(
        name="fault",
        summary="finds the step and the layer at which a converted model diverges from its source",
        explain=_function("_locate.search:locate"),
    )
    yield Reporter(
        name="formats",
        summary="names a source that no loader knows",
        identify=_function("_formats:identify"),
    )
    yield Reporter(
        name="keep-failed",
        summary="the work of a failed conversion",
        options=(KeepFailedOptions,),
        keep_failed=_function("_keep_failed:keep_failed"),
    )
    yield Reporter(
        name="raw-sample",
        summary="one sample's tensors as raw files",
        options=(RawSampleOptions,),
        add_files=_function("_raw_sample:write_raw_sample"),
    )
    yield Reporter(
        name="report",
        summary="report.html, and the closing summary",
        describe=_function("_report:write_report"),
        summarize=_function("_summary:show_summary"),
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="inspect",
        summary="Describe a bundle, an ONNX file or another source.",
        arguments=(Argument("source", "What to describe."),),
        main=_function("_inspect:inspect"),
    )
    yield Command(
        name="plugins", summary="List the installed plugins.", main=_function("_doctor:plugins")
    )
    yield Command(
        name="doctor",
        summary="Say what works on this machine, and how to fix what does not.",
        main=_function("_doctor:doctor"),
    )
    yield Command(
        name="completion",
        summary="Print the script that completes commands and flags in a shell.",
        arguments=(Argument("name", "The shell: bash, zsh or fish."),),
        main=_function("_completion:main"),
    )
    yield Command(
        name="schema",
        summary="Print the JSON Schema of manifest.json.",
        main=_function("_schema:main"),
    )
    yield Command(
        name="new-plugin",
        summary="Write a plugin's package, with tests that pass, to start from.",
        arguments=(
            Argument("kind", "backend, loader or postprocessor."),
            Argument("name", "What users will call it."),
            Argument(
                "output", "Default: graphport-NAME.", ("--output", "-o"), "DIR", required=False
            ),
        ),
        main=_function("_scaffold:main"),
    )
