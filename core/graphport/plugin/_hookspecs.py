"""The hooks. Each only announces records; the core picks among them by name."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from graphport.plugin._calibration import CalibrationFormat
from graphport.plugin._executors import Executor
from graphport.plugin._precision import Reducer
from graphport.plugin._records import (
    Backend,
    Command,
    Contract,
    Exporter,
    Library,
    Loader,
    Pass,
    Postprocessor,
    Task,
)

#: A plugin's entry-point module states the version that it was written for as GRAPHPORT_API.
API_VERSION = 1

hookimpl = pluggy.HookimplMarker("graphport")
hookspec = pluggy.HookspecMarker("graphport")


@hookspec
def graphport_loaders() -> Iterable[Loader]:
    """Recognise a source, and load it as a model."""
    return ()


@hookspec
def graphport_exporters() -> Iterable[Exporter]:
    """Turn a model's network into an ONNX graph."""
    return ()


@hookspec
def graphport_postprocessors() -> Iterable[Postprocessor]:
    """Attach decoding, selection or pre-processing to a graph."""
    return ()


@hookspec
def graphport_backends() -> Iterable[Backend]:
    """Compile a graph for a runtime, and run it there."""
    return ()


@hookspec
def graphport_passes() -> Iterable[Pass]:
    """Rewrite a graph without changing what it takes and gives."""
    return ()


@hookspec
def graphport_reducers() -> Iterable[Reducer]:
    """Take a network to a lower precision."""
    return ()


@hookspec
def graphport_calibration_formats() -> Iterable[CalibrationFormat]:
    """Write calibration samples for another program, and read them back."""
    return ()


@hookspec
def graphport_tasks() -> Iterable[Task]:
    """Say how a kind of model is fed, read, compared and scored."""
    return ()


@hookspec
def graphport_contracts() -> Iterable[Contract]:
    """Give a graph the tensor names and layouts that another program expects."""
    return ()


@hookspec
def graphport_commands() -> Iterable[Command]:
    """Add subcommands."""
    return ()


@hookspec
def graphport_libraries() -> Iterable[Library]:
    """Name the libraries that the plugin imports."""
    return ()


@hookspec
def graphport_executors() -> Iterable[Executor]:
    """Run the jobs of a batch somewhere else."""
    return ()
