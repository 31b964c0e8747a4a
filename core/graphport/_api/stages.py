"""The values that the stages pass on, and the records that take part between the stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from graphport._api.adapter import Adapter, Case
from graphport._api.backends import Backend, Target
from graphport._api.commands import Shell
from graphport._api.data import Conversion, FileLayout, Source
from graphport._api.records import (
    Contract,
    Exporter,
    Loader,
    Pass,
    Postprocessor,
    Record,
    Reducer,
    Task,
)
from graphport._api.registry import Registry
from graphport._bundle.bundle import Bundle
from graphport._bundle.destination import Destination
from graphport._bundle.manifest import Axis, Budget, Check, Interface, Manifest, Tensors
from graphport._options import ConvertOptions, Request
from graphport._support.messages import RequestError

if TYPE_CHECKING:
    from onnx import ModelProto

    from graphport._bundle.evidence import Expectation


@dataclass(frozen=True, kw_only=True)
class ConversionJob:
    """A resolved request: the loaded model, its plan, and the records that will work on it."""

    registry: Registry
    source: Source
    conversion: Conversion
    loader: Loader
    task: Task
    adapter: Adapter
    exporter: Exporter
    #: The passes of the raw network, and then the postprocessors and the other passes.
    network_steps: Sequence[Pass]
    graph_steps: Sequence[Postprocessor | Pass]
    contract: Contract | None
    backends: Sequence[Backend]
    #: None if the ONNX graph keeps the source's precision.
    reducer: Reducer | None
    #: All records whose options hold for this conversion.
    records: Sequence[Record]
    layout: FileLayout | None
    #: A temporary folder on the output's file system.
    workspace: Path
    cache: CacheSession | None

    @property
    def options(self) -> ConvertOptions:
        return self.conversion.request.read(ConvertOptions)

    @property
    def lossy(self) -> bool:
        """Whether the converted model will round more coarsely than the source does."""
        reduced = self.options.precision != self.conversion.model.precision
        return reduced or bool(self.conversion.capabilities.tolerance)


@dataclass(frozen=True)
class Graph:
    """An ONNX graph on its way, with what has been done to it."""

    #: With its weights, unless it ``is_large``.
    proto: ModelProto
    #: With the opset that the export needed.
    conversion: Conversion
    axes: Mapping[str, Axis]
    steps: tuple[str, ...] = ()
    added_domains: frozenset[str] = frozenset()
    #: The graph before a step added operators of those domains.
    portable: ModelProto | None = None
    #: The raw network at the source's precision, if this is a later graph.
    origin: Graph | None = None

    @property
    def network(self) -> Graph:
        return self.origin or self


@dataclass(frozen=True)
class Build:
    """A finished graph and its backends' files, in the folder that may become the bundle."""

    graph: Graph
    interface: Interface
    model: Path
    targets: Sequence[Target]
    #: By backend, why it cannot run the graph here.
    not_run: Mapping[str, str]

    @property
    def runnable(self) -> list[Target]:
        return [target for target in self.targets if target.backend.name not in self.not_run]


@dataclass(frozen=True)
class Failure:
    """The first run that failed a comparison."""

    target: Target
    samples: Sequence[Tensors]
    #: The widest limit of their tensors. Smaller differences are rounding errors.
    limit: float


@dataclass(frozen=True)
class Verification:
    """What verification has found."""

    checks: Sequence[Check]
    #: The source's side of the cases, thinned.
    cases: Sequence[Expectation] = ()
    #: By backend, for the first cases: the name, the sample, and both sides' final results.
    examples: Mapping[str, Sequence[tuple[Any, ...]]] = field(default_factory=dict)
    failure: Failure | None = None
    budget: Budget | None = None
    #: What to try if a check has failed.
    advice: str = "Try another exporter or opset, or fixed shapes, to narrow it down."

    @property
    def stored_cases(self) -> list[Expectation]:
        return [case for case in self.cases if case.use == "stored"]


@dataclass(frozen=True)
class Work:
    """All that the stages have made, before it is published or refused."""

    job: ConversionJob
    build: Build
    verification: Verification
    source_checks: Sequence[Check]
    notes: Sequence[str]


#: From the verified exact build to the one that is delivered, or to one whose checks have failed.
Search: TypeAlias = Callable[[Build, Verification], tuple[Build, Verification]]


@dataclass(frozen=True, kw_only=True)
class PrecisionSearch(Record):
    """Finds and checks a model that rounds more coarsely than its source. There is one at most."""

    #: Called before the export, to refuse wrong inputs at once. None unless the job is ``lossy``.
    start: Callable[[ConversionJob], Search | None]
    #: Checks such a bundle again: gets its ``Subject``, manifest, task and stored cases.
    verify: Callable[[Any, Manifest, Task, Sequence[Expectation]], Verification]


@dataclass(frozen=True, kw_only=True)
class TolerancePolicy(Record):
    """Sets how far a converted model may be from its source. There is one at most."""

    #: Gets the raw network. Gives a function that runs the source on a case, and adds the limits.
    start: Callable[[ConversionJob, Graph], Callable[[Case], Expectation]]


@dataclass(frozen=True, kw_only=True)
class Reporter(Record):
    """Tells the user more about a conversion. It changes no model and no verdict."""

    #: For a source that no loader knows: an error that says what it is, and how to convert it.
    identify: Callable[[Registry, Source], RequestError | None] | None = None
    #: After a failed comparison, given the error's cause: a sentence to add to it.
    explain: Callable[[Work, Failure, str], str] | None = None
    #: Given that cause: may keep the failed work, and then says where.
    keep_failed: Callable[[Work, Destination, str], str | None] | None = None
    #: Writes further files into the folder of a bundle that has passed.
    add_files: Callable[[ConversionJob, Build, Verification], None] | None = None
    #: Writes files about the manifest into a bundle's folder, and returns their names.
    describe: Callable[[Registry, Path, Manifest, Adapter, Verification], list[str]] | None = None
    #: Prints the closing summary on the command line.
    summarize: Callable[[Shell, Bundle], None] | None = None


class CacheSession(Protocol):
    """One conversion's use of a cache. Each ``restore`` gives None if it has nothing that holds."""

    def restore_bundle(self) -> tuple[Path, Sequence[Path]] | None:
        """A finished bundle in the workspace, and the files of its source."""

    def keep_bundle(self, job: ConversionJob, folder: Path) -> None: ...

    def restore_network(self, job: ConversionJob) -> Graph | None: ...

    def keep_network(self, job: ConversionJob, network: Graph, notes: Sequence[str]) -> None: ...

    def restore(self, key: Sequence[object]) -> Any:
        """The JSON data that a plugin has kept for this source."""

    def keep(self, key: Sequence[object], data: object) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Cache(Record):
    """Keeps results from one conversion to the next. There is one at most."""

    #: Gets the workspace last. The session is None if the cache is off.
    open: Callable[[Registry, Source, Request, Path], AbstractContextManager[CacheSession | None]]
