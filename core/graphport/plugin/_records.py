"""The frozen, named records that hooks yield."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from graphport._errors import RequestError
from graphport.plugin._adapter import Adapter
from graphport.plugin._data import Axis, Capabilities, Conversion, Model, Plan, Source, Tensors
from graphport.plugin._options import Extent, Options, Request

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnx import ModelProto

    from graphport._bundle.bundle import Bundle
    from graphport.plugin._precision import Meter


def deferred(target: str) -> Callable[..., Any]:
    """A stand-in for ``"package.module:function"`` that imports the module when it is called."""
    module, _, name = target.partition(":")

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(module), name)(*args, **kwargs)

    return call


@dataclass(frozen=True, kw_only=True)
class Record:
    #: Unique among the installed records of its kind.
    name: str
    #: One line, for listings and errors.
    summary: str
    #: The option classes that the record reads. Records may share a class.
    options: tuple[type[Options], ...] = ()


class Claim(enum.IntEnum):
    """How well a loader knows a source. The highest claim wins."""

    NONE = 0
    GENERIC = 1
    SPECIFIC = 2


@dataclass(frozen=True, kw_only=True)
class Loader(Record):
    #: Imports no framework. May raise ``RequestError`` for a damaged file of the loader's kind,
    #: which is reported if no other loader claims the source.
    claim: Callable[[Source], Claim]
    #: Reads the source that it has claimed.
    load: Callable[[Source, Request], Model]
    #: Entered before ``load``, and left when the model is no longer used, also after a failure.
    #: It puts back what loading and running the model change in the process.
    context: Callable[[], AbstractContextManager[object]] = nullcontext


class OpsetTooLowError(RequestError):
    """Raised by an exporter. The core tries ``needed`` unless the user chose the opset."""

    def __init__(self, cause: str, needed: int) -> None:
        super().__init__(cause, f"Use --opset {needed} or higher.")
        self.args = (cause, needed)
        self.needed = needed


@dataclass(frozen=True)
class Layer:
    """One call of a part of the source's network."""

    name: str
    #: What it is, such as its class.
    kind: str
    inputs: Sequence[NDArray[Any]]
    outputs: Sequence[NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Exporter(Record):
    #: As in ``Model.framework``.
    framework: str
    #: Gives the raw network, with the plan's inputs and the model's output names.
    export: Callable[[Conversion], ModelProto]
    #: Whether this is the framework's exporter when the user names none.
    default: bool = False
    #: For finding a fault: runs the network on these feeds, and gives its layers as they end. The
    #: last is the whole network, with an empty name.
    layers: Callable[[Conversion, Tensors], Sequence[Layer]] | None = None
    #: Within this, the framework's layers add errors of about a millionth to their outputs. It
    #: shows how far rounding alone moves the source, from which verification's limits follow.
    rounding_noise: Callable[[], AbstractContextManager[object]] = nullcontext


def _always(conversion: Conversion) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class GraphStep(Record):
    #: Returns a new graph and leaves the given one alone; or that very one, if it did nothing.
    run: Callable[[ModelProto, Conversion], ModelProto]
    #: Whether it runs in this conversion. By default it always does.
    applies: Callable[[Conversion], bool] = _always
    #: Steps of one kind run by rising order, and then by name.
    order: int = 50
    #: Operator domains that it adds. Where no backend can run them, the graph is verified as it
    #: was before this step, which must therefore be a pass.
    custom_domains: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Postprocessor(GraphStep):
    """Attaches work to the graph's ends, and so may change its inputs and outputs."""


@dataclass(frozen=True, kw_only=True)
class Pass(GraphStep):
    """Rewrites the graph, and keeps its inputs, outputs and opset."""

    #: "network" runs before the postprocessors, "graph" after them.
    scope: Literal["network", "graph"] = "graph"


@dataclass(frozen=True, kw_only=True)
class Contract(Record):
    """Tensor names and layouts that other programs expect, in place of the task's own."""

    #: Replaces the finished graph's outputs.
    attach: Callable[[ModelProto, Conversion], ModelProto]
    #: Turns those outputs, in the file's order, back into the task's, given the feeds and the
    #: description.
    read: Callable[[Tensors, Tensors, Mapping[str, Any]], Tensors]
    #: The file's name for each of the task's inputs.
    inputs: Mapping[str, str] = field(default_factory=dict)
    #: Operator domains that it adds. Where no backend can run them, the graph that feeds them is
    #: verified.
    custom_domains: frozenset[str] = frozenset()
    #: Options that depend on the loaded model. They hold where the request gives none.
    options_for: Callable[[Model], Mapping[str, Any]] | None = None


@dataclass(frozen=True)
class Lever:
    """Options of a task that may make its model faster. ``tune`` tries them."""

    options: Mapping[str, Any]
    #: Whether the results stay the same. If not, the accuracy budget applies.
    exact: bool = True
    #: Whether the network must be exported anew for it.
    exports: bool = False


@dataclass(frozen=True, kw_only=True)
class Task(Record):
    #: Applies the request to a model. The extent is ``--batch``, or the model's default.
    plan: Callable[[Model, Request, Extent | None, Capabilities], Plan]
    #: Binds a description and the labels.
    adapter: Callable[[Mapping[str, Any], Sequence[str], Request], Adapter]
    #: Measures the accuracy budget. None if the task has no metric.
    meter: Callable[..., Meter] | None = None
    #: For a description, groups of levers. At most one of each group is kept.
    levers: Callable[[Mapping[str, Any]], Sequence[Sequence[Lever]]] | None = None
    #: The pydantic models that its description may be, as "module:Class", for the JSON Schema.
    described_by: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Availability:
    """What a backend can do on this machine."""

    can_compile: bool = True
    can_run: bool = True
    #: What is there, or what is missing and how to get it.
    detail: str = ""
    fix: str = ""


@dataclass(frozen=True)
class Artifact:
    """The files of one backend."""

    #: The ONNX graph.
    model: Path
    #: Where the backend's files lie: a folder of its own in a bundle, or beside a loose model.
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


class Runner(Protocol):
    """Threads take turns at one, unless it has an attribute ``thread_safe`` that is true."""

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
    #: For the report: Python that runs the bundle's files with the bare runtime, from the bundle's
    #: folder. It finds the dict ``feeds`` and the list ``names``, and sets the dict ``outputs``.
    snippet: str | None = None
    #: Raises ``RequestError`` for a plan that it could not compile, before the wait for the export.
    check_plan: Callable[[Plan, Request], None] | None = None

    def capabilities_for(self, request: Request) -> Capabilities:
        return self.capabilities(request) if callable(self.capabilities) else self.capabilities


class Shell(Protocol):
    """The terminal, as a plugin's command sees it."""

    @property
    def program(self) -> str:
        """The name that the user typed."""

    @property
    def as_json(self) -> bool:
        """Whether ``--json`` was given."""

    def json(self, value: Any) -> None:
        """Print the one JSON value, for a command that makes no bundle."""

    def print(self, text: str) -> None:
        """Write to standard output; with ``--json``, to standard error."""

    def report(self, bundle: Bundle) -> None:
        """Print the closing summary of a conversion, as JSON if that was asked for."""


@dataclass(frozen=True, kw_only=True)
class Command(Record):
    """A subcommand that parses its own arguments. The core takes out --debug and --json."""

    #: Gets the words after the command's name.
    run: Callable[[Sequence[str], Shell], None]


@dataclass(frozen=True, kw_only=True)
class Library(Record):
    """A module that a plugin imports, for ``doctor`` and for the manifest's tool versions."""

    #: The distributions that can provide it. Two of them in one environment are a fault.
    distributions: tuple[str, ...]
    #: Imports it, where a plain import of ``name`` will not do.
    load: Callable[[], object] | None = None
    #: The extra that brings it, if the plugin works without it. Then its absence is no fault, and
    #: ``load`` raises errors that name their own fix.
    extra: str | None = None
    #: Gives the command that installs it, where the extra alone will not do.
    install: Callable[[], str] | None = None
