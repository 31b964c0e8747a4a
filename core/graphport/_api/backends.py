"""The record of a backend, and what it is given to compile and to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from graphport._api.data import Capabilities, Conversion, Plan
from graphport._api.records import Record
from graphport._bundle.manifest import Axis, Check, TensorMap, Tensors
from graphport._options import Request


@dataclass(frozen=True, kw_only=True)
class Availability:
    """What a backend can do on this machine."""

    can_compile: bool = True
    can_run: bool = True
    #: What is there, or what is missing and how to get it.
    detail: str = ""
    fix: str = ""
    #: It runs in an emulator of the device, so its speed here says nothing.
    emulated: bool = False
    #: Why the delivered file is not what runs, if it is not. The verdict then says so.
    file_not_run: str = ""


@dataclass(frozen=True)
class Artifact:
    """The files of one backend."""

    #: The ONNX graph. See ``Backend.external_data`` for one of over 2 GB.
    model: Path
    #: Where the backend's files lie: a folder of its own in a bundle, or beside a single file.
    #: So it names them after ``model``. The folder exists if the backend compiles.
    folder: Path
    precision: str = "fp32"
    #: The axes that vary, by the names that the graph's inputs give them.
    axes: Mapping[str, Axis] = field(default_factory=dict)
    #: For ``open``: what ``compile`` or ``prepare`` returned, and whether it was the latter.
    built: Mapping[str, Any] = field(default_factory=dict)
    prepared_only: bool = False
    #: For a compiler that quantizes: feeds of one sample each, made as they are read.
    calibration: Sequence[Tensors] = ()
    #: For ``prepare``: the batches that ``verify`` feeds, one for each case that the bundle keeps.
    examples: Sequence[Tensors] = ()
    #: For ``prepare``: a folder to make for files that hold the user's data, such as calibration
    #: samples. They are written beside the bundle, to ``<bundle>-private``, and never into it.
    private: Path | None = None
    #: For a backend with a ``framework``: the plan, and in ``model`` a copy of the network.
    conversion: Conversion | None = None
    #: For ``open``: each shape will be run only a few times, so preparing for each does not pay.
    few_runs: bool = False


class Runner(Protocol):
    """Threads take turns at one, unless it has an attribute ``thread_safe`` that is true.

    If it has a method ``spare_memory``, verification calls that first. From then on, it should
    free its working memory after each run.
    """

    def run(self, feeds: Tensors) -> Tensors:
        """All of the graph's outputs by name, as arrays that a later call does not change.

        A runner that has no answer for these feeds raises ``UnavailableError``, and the check
        that asked is "not run".
        """

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Backend(Record):
    #: What it can do on this machine.
    availability: Callable[[Request], Availability]
    #: Loads its files, to run them.
    open: Callable[[Artifact, Request], Runner]
    #: Writes the backend's files into the artifact's folder. None if it runs ONNX as it is.
    #: What it returns, as JSON data, goes into the manifest.
    compile: Callable[[Artifact, Request], Mapping[str, Any] | None] | None = None
    #: For ``--prepare-only``, in place of ``compile``: writes what the compiler would need.
    prepare: Callable[[Artifact, Request], Mapping[str, Any] | None] | None = None
    #: What it can take; a function where that depends on options or on an installed version.
    capabilities: Capabilities | Callable[[Request], Capabilities] = field(
        default_factory=Capabilities
    )
    #: Whether this is the backend when the user names none.
    default: bool = False
    #: Turns the backend's sections of a deploy config, and a device such as "cuda:0" if one was
    #: named, into options. It refuses each key that it does not honour.
    read_config: Callable[[Mapping[str, Any], str | None], Mapping[str, Any]] | None = None
    #: Whether ``batch`` must give this conversion a machine with a GPU.
    needs_gpu: Callable[[Request], bool] | None = None
    #: For ``client``: Python that runs its files, which lie below ``folder``, with the bare
    #: runtime. It finds the dict ``feeds``, the lists ``input_names`` and ``names``, and the
    #: modules ``np``, ``json``, ``os`` and ``sys``. It sets the dict ``outputs``. What precedes a
    #: line "# For each input:" is run once. Without that line, all of it is run for each input,
    #: with ``folder`` as the working directory.
    snippet: str | None = None
    #: For ``client``: Jinja templates, in a folder for each further language.
    client_templates: Path | None = None
    #: Raises ``RequestError`` for a plan that it could not compile, before the wait for the export.
    check_plan: Callable[[Plan, Request], None] | None = None
    #: As in ``Model.framework``, if it compiles the source's network and not the ONNX file. It then
    #: gets no postprocessing, and reduces the precision itself.
    framework: str | None = None
    #: After ``compile``: the names, order and layouts of its file's inputs and outputs, where they
    #: are not the graph's. Its runner then takes and gives those.
    map_tensors: Callable[[Artifact], Sequence[TensorMap]] | None = None
    #: Checks of what it has compiled beside the files that its runner loads. They are made only
    #: at the conversion, so they may run code that a bundle from elsewhere must not.
    check_files: Callable[[Artifact, Request], Sequence[Check]] | None = None
    #: Whether it takes a graph of over 2 GB, whose weights lie beside it in ``<model>.data``.
    external_data: bool = False

    def capabilities_for(self, request: Request) -> Capabilities:
        own = self.capabilities(request) if callable(self.capabilities) else self.capabilities
        return replace(own, postprocessing=False, quantizes=True) if self.framework else own


@dataclass(frozen=True)
class Target:
    """A backend with its files, and the request that it reads."""

    backend: Backend
    request: Request
    artifact: Artifact
    tensors: Sequence[TensorMap] = ()

    def compile(self) -> Target:
        """Write the backend's files for ``artifact.model``, if it has a compiler."""
        artifact = self.artifact
        if self.backend.compile:
            artifact.folder.mkdir(exist_ok=True)
            built = self.backend.compile(artifact, self.request) or {}
            artifact = replace(artifact, built=built, prepared_only=False)
        tensors = self.backend.map_tensors(artifact) if self.backend.map_tensors else ()
        return replace(self, artifact=artifact, tensors=tensors)

    def open(self) -> Runner:
        """A runner that takes and gives the graph's own names and layouts."""
        runner = self.backend.open(self.artifact, self.request)
        return _MappedRunner(runner, self.tensors) if self.tensors else runner


class _MappedRunner:
    def __init__(self, runner: Runner, tensors: Sequence[TensorMap]) -> None:
        self._runner, self._tensors, self.close = runner, tensors, runner.close
        self.thread_safe = getattr(runner, "thread_safe", False)

    def run(self, feeds: Tensors) -> Tensors:
        feeds, own = dict(feeds), {}
        for each in (each for each in self._tensors if each.name in feeds):
            own[each.backend_name] = _permuted(feeds.pop(each.name), each.permutation)
        results, outputs = dict(self._runner.run(own | feeds)), {}
        for each in (each for each in self._tensors if each.backend_name in results):
            inverse = [*map(each.permutation.index, sorted(each.permutation))]
            outputs[each.name] = _permuted(results.pop(each.backend_name), inverse)
        return results | outputs


def _permuted(array: Any, axes: Sequence[int]) -> Any:
    return array.transpose(axes).copy() if axes else array
