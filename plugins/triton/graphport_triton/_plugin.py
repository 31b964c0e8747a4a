"""Declares the ``triton`` command."""

from collections.abc import Iterator

from graphport.plugin import Command, deferred, hookimpl

GRAPHPORT_API = 1


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="triton",
        summary="Put a bundle's model into a model repository of Triton Inference Server.",
        run=deferred("graphport_triton._command:run"),
    )
