"""The hooks. Each only yields records, such as the example, and the core picks among them."""
# mypy: disable-error-code="empty-body"

from collections.abc import Iterable

import pluggy

from graphport._api.backends import Backend
from graphport._api.commands import Command, Executor
from graphport._api.records import (
    CalibrationFormat,
    Contract,
    Exporter,
    Library,
    Loader,
    Pass,
    Postprocessor,
    Reducer,
    Task,
)
from graphport._api.stages import Cache, PrecisionSearch, Reporter, TolerancePolicy

#: A plugin's entry-point module states the version that it was written for as GRAPHPORT_API.
API_VERSION = 1
hookimpl = pluggy.HookimplMarker("graphport")
hookspec = pluggy.HookspecMarker("graphport")


@hookspec
def graphport_loaders() -> Iterable[Loader]:
    """Recognise a source, and load it as a model.

    Example: ``Loader(name="mine", summary="my checkpoints", claim=claim, load=load)``
    """


@hookspec
def graphport_tasks() -> Iterable[Task]:
    """Say how a kind of model is fed, read, compared and scored.

    Example: ``Task(name="depth", summary="depth maps", plan=plan, adapter=DepthAdapter)``
    """


@hookspec
def graphport_exporters() -> Iterable[Exporter]:
    """Turn a model's network into an ONNX graph.

    Example: ``Exporter(name="jax", summary="traces JAX", framework="jax", export=export)``
    """


@hookspec
def graphport_postprocessors() -> Iterable[Postprocessor]:
    """Attach decoding, selection or pre-processing to a graph.

    Example: ``Postprocessor(name="top-k", summary="best classes", run=attach, applies=asked)``
    """


@hookspec
def graphport_passes() -> Iterable[Pass]:
    """Rewrite a graph without changing what it takes and gives.

    Example: ``Pass(name="fold-pads", summary="merges Pad into Conv", run=fold_pads)``
    """


@hookspec
def graphport_contracts() -> Iterable[Contract]:
    """Give a graph the tensor names and layouts that another program expects.

    Example: ``Contract(name="my-sdk", summary="for my SDK", attach=attach, read=read)``
    """


@hookspec
def graphport_backends() -> Iterable[Backend]:
    """Compile a graph for a runtime, and run it there.

    Example: ``Backend(name="card", summary="my card", availability=check, open=CardRunner)``
    """


@hookspec
def graphport_reducers() -> Iterable[Reducer]:
    """Quantize a network, or take it to another lower precision.

    Example: ``Reducer(name="fp8", summary="E4M3", calibrate=f, needs_samples=True, tolerance=0.2)``
    """


@hookspec
def graphport_precision_searches() -> Iterable[PrecisionSearch]:
    """Choose among a reducer's candidates, and measure what they lose.

    Example: ``PrecisionSearch(name="greedy", summary="by layer", start=start, verify=verify)``
    """


@hookspec
def graphport_tolerance_policies() -> Iterable[TolerancePolicy]:
    """Set verification's limits for a source, in place of 1e-4 of each tensor's largest value.

    Example: ``TolerancePolicy(name="strict", summary="a tenth of the usual", start=start)``
    """


@hookspec
def graphport_calibration_formats() -> Iterable[CalibrationFormat]:
    """Write calibration samples for another program, and read them back.

    Example: ``CalibrationFormat(name="raw", summary="bytes", write=w, recognises=is_raw, read=r)``
    """


@hookspec
def graphport_reporters() -> Iterable[Reporter]:
    """Add files that describe a bundle, or say more about a failed check.

    Example: ``Reporter(name="card", summary="a model card", describe=write_card)``
    """


@hookspec
def graphport_caches() -> Iterable[Cache]:
    """Keep exported networks and finished bundles between conversions.

    Example: ``Cache(name="shared", summary="on our file server", open=open_cache)``
    """


@hookspec
def graphport_commands() -> Iterable[Command]:
    """Add subcommands.

    Example: ``Command(name="upload", summary="Upload a bundle.", main=upload, arguments=(path,))``
    """


@hookspec
def graphport_executors() -> Iterable[Executor]:
    """Run the jobs of a batch somewhere else.

    Example: ``Executor(name="slurm", summary="on a Slurm cluster", run=submit)``
    """


@hookspec
def graphport_libraries() -> Iterable[Library]:
    """Name the libraries that the plugin imports.

    Example: ``Library(name="MNN", summary="runs MNN files", distributions=("MNN",))``
    """
