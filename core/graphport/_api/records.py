"""The frozen, named records that hooks yield for loading, export and postprocessing."""

from __future__ import annotations

import enum
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from graphport._api.adapter import Adapter
from graphport._api.data import Capabilities, Conversion, Model, Plan, Source
from graphport._bundle.manifest import Tensors, TensorSpec
from graphport._options import Extent, Options, Request
from graphport._support.messages import RequestError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnx import ModelProto


def deferred(target: str) -> Callable[..., Any]:
    """A function that imports ``target``, "package.module:function", only when it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(target)(*args, **kwargs)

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
    #: A further claim, for a source that the request's options describe. The higher one counts.
    claim_with: Callable[[Source, Request], Claim] = lambda source, request: Claim.NONE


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


@dataclass(frozen=True, kw_only=True)
class GraphStep(Record):
    #: Returns the changed graph. It gets a copy, which it may edit in place.
    run: Callable[[ModelProto, Conversion], ModelProto]
    #: Whether it runs in this conversion. By default it always does.
    applies: Callable[[Conversion], bool] = lambda conversion: True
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
    """A tuning option: settings of a task that may make its model faster."""

    options: Mapping[str, Any]
    #: Whether the results stay the same. If not, the accuracy budget applies.
    exact: bool = True
    #: Whether the network must be exported anew for it.
    exports: bool = False


class Meter(Protocol):
    """A task's metric, for the accuracy budget. ``outputs`` and ``feeds`` are the raw network's.

    A truth is what one input should give, and a tally is how a result compares with it. Both are
    the meter's own, and are kept for every input, so they are small. Two inputs may be in work at
    once, in different threads.

    `compare` uses three more methods, if a meter has them. ``class_scorers(truths, tallies)`` gives
    each class's scorer, with the number of inputs that have the class. ``beyond_metric(old, new)``
    is ``unscored`` for two results. ``own_scorer`` replaces a ``scorer`` that suits only rounding.
    """

    #: The metric's name. It is in points from 0 to 100, and more is better.
    metric: str
    #: Whether the request names labels.
    labelled: bool
    #: Whether the truths from ``guess`` only stand in for labels.
    estimates: bool
    #: Whether one input is simply right or wrong, so that few inputs can hide a large loss.
    all_or_nothing: bool

    def label(self, item: Any, sample: Tensors) -> Any:
        """The truth, from the labels of one of the user's files."""

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        """A pseudo-label from the FP32 network. With no sample, the feeds are the input itself."""

    def read(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        """The result, as ``Adapter.interpret`` gives it for the finished graph."""

    def tally(self, truth: Any, result: Any) -> Any: ...

    def scorer(self, tallies: Sequence[Any]) -> Callable[[NDArray[Any]], float]:
        """The metric, given how often each input counts. NaN if there is nothing to score."""

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        """Sensitivity: a smooth measure of how far other outputs are from these."""

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        """From 0 to 1: how far apart the final results of two observations are."""

    def unscored(
        self, expected: Tensors, actual: Tensors
    ) -> Mapping[str, tuple[float, float, float]]:
        """For parts of the results that the metric leaves out: gap, limit and this input's weight.

        The gap is NaN where there is nothing to compare. An input in which the source is sure of
        nothing weighs little.
        """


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


class Reduction(Protocol):
    """A calibrated network, whose ranges are known, and from which candidates are made."""

    @property
    def layers(self) -> Mapping[str, int]:
        """Each layer's multiply-accumulates."""

    @property
    def pinned(self) -> Mapping[str, str]:
        """The layers that stay in FP32 in every candidate, each with the reason."""

    @property
    def methods(self) -> Sequence[str]:
        """The ways to choose ranges, the most promising first."""

    def build(self, method: str, floats: Collection[str]) -> ModelProto:
        """The network with these further layers in FP32. Its inputs and outputs are unchanged."""


@dataclass(frozen=True, kw_only=True)
class Reducer(Record):
    """A quantizer. It takes the raw network to the precision that it is named after."""

    #: Observes the FP32 network on batches of feeds.
    calibrate: Callable[[ModelProto, Conversion, Sequence[Tensors]], Reduction]
    #: Whether the feeds must be the user's. If not, they are verification's cases as well.
    needs_samples: bool
    #: The RMS error, as a share of a tensor's RMS, that is allowed where no budget was measured.
    tolerance: float
    min_opset: int = 11
    #: Gives a graph that rounds in FP32 as the given one would at its own precision. It is for
    #: measuring, where runtimes may compute more exactly than the hardware will.
    emulate: Callable[[ModelProto], ModelProto] | None = None


@dataclass(frozen=True, kw_only=True)
class CalibrationFormat(Record):
    """A layout of calibration samples on the disk. The specs are the network's inputs."""

    #: Makes the file or folder. The samples are made as they are read: hold one at a time.
    write: Callable[[Path, Sequence[Tensors], Sequence[TensorSpec]], None]
    #: Whether the path holds this layout.
    recognises: Callable[[Path], bool]
    #: A reader for each sample, in order. graphport checks names, shapes and values.
    read: Callable[[Path, Sequence[TensorSpec]], Sequence[Callable[[], Tensors]]]
    #: Whether a new set may take the path's place, where ``recognises`` is not strict enough.
    replaces: Callable[[Path], bool] | None = None
    folder: bool = False
    #: Its reader takes one shape, so a model whose size would vary gets a fixed one.
    one_shape: bool = False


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
