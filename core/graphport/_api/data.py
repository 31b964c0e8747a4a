"""The values that describe a conversion: its source, its model and its plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphport._bundle.bundle import Bundle
from graphport._bundle.manifest import Assumption, Axis, Check, Tensors, TensorSpec
from graphport._options import Extent, Request


@dataclass(frozen=True)
class Source:
    """What the user asked to convert: a path, a name that a loader knows, or an object."""

    text: str
    #: What was given to ``graphport.convert`` in place of a path. ``text`` is its class's name.
    value: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, given: object) -> Source:
        if isinstance(given, str | os.PathLike):
            return cls(os.path.expanduser(given))  # noqa: PTH111
        return cls(type(given).__name__, given)

    @property
    def path(self) -> Path | None:
        """The file or folder of that name, if there is one."""
        path = Path(self.text)
        try:
            return path if self.text and self.value is None and path.exists() else None
        except OSError:  # a name need not be a legal path
            return None


@dataclass(frozen=True)
class ValidationSet:
    """Where a source says that its validation data lie. They need not be on this machine."""

    folder: Path
    #: A file that names them, in order. None: all that the folder holds.
    listing: Path | None = None
    #: How the files' names end. A list in plain text leaves that out.
    suffix: str = ""
    #: The places of those that belong to the set, or how many: the first, or the last if negative.
    indices: int | tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a loader makes of a source."""

    name: str
    #: Name of the task record, which alone reads ``description`` and ``reference``.
    task: str
    #: Picks the exporter, which alone reads ``network``.
    framework: str
    network: Any
    #: Names for the network's outputs, in order.
    outputs: tuple[str, ...]
    #: JSON data: pre-processing, decoding, thresholds.
    description: Mapping[str, Any]
    #: How the source itself predicts. It must share no code with the exported graph's decoding.
    #: None if it cannot be run here; one of ``checks`` then says why.
    reference: Any
    labels: tuple[str, ...] = ()
    #: The files that were read, the weights first. Their hashes go into the manifest.
    files: tuple[Path, ...] = ()
    #: Writers of further files that the task needs at run time, by their paths in the bundle.
    assets: Mapping[str, Callable[[Path, Conversion], None]] = field(default_factory=dict)
    #: Inputs that the network is known to take. They are the user's, and go into no bundle.
    example: Tensors | None = None
    #: Checks that the loader made, such as strict loading.
    checks: tuple[Check, ...] = ()
    #: What the loader had to guess. The conversion is refused unless the user accepts these.
    assumptions: tuple[Assumption, ...] = ()
    #: What the network computes in. One that is not FP32 is delivered as it is.
    precision: str = "fp32"
    #: Defaults for ``--batch`` and ``--opset``, where the source has its own.
    batch: Extent | None = None
    opset: int | None = None
    #: What to calibrate with if the user names nothing.
    validation_sets: tuple[ValidationSet, ...] = ()
    #: Operator domains, beside the standard ones, that the source itself uses.
    custom_domains: frozenset[str] = frozenset()
    #: The bundle that the model was read from, whose record of the original is carried on.
    bundle: Bundle | None = None


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can take. Other records read this, never a backend's name."""

    precisions: frozenset[str] = frozenset({"fp32"})
    dynamic_shapes: bool = True
    max_opset: int | None = None
    #: The default opset, where the backend is best known to work with an older one.
    usual_opset: int | None = None
    unsupported_operators: frozenset[str] = frozenset()
    #: Operators that it takes, and that a step uses only if asked to or if it has no other way.
    avoided_operators: frozenset[str] = frozenset()
    #: It runs a whole network well inside a ``Loop``.
    layers_in_loops: bool = False
    #: Operator domains, beside the standard ones, that steps may add for it.
    custom_domains: frozenset[str] = frozenset()
    max_top_k: int | None = None
    #: If False it takes the raw network alone, and ``run`` does the rest on the host.
    postprocessing: bool = True
    #: Options that tasks take as given for it, unless the user sets them or the model cannot. Tasks
    #: on images know ``embed_preprocess``, and ``fixed_size`` for the model's usual size.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Its compiler reduces the precision itself, so it gets the FP32 graph and the samples.
    quantizes: bool = False
    #: The same for these precisions alone. For the others it gets a graph that is reduced already.
    own_precisions: frozenset[str] = frozenset()
    #: For a backend that rounds in its own way: the RMS error that it may add, as a share of a
    #: tensor's RMS. The results must still agree, and the accuracy budget must hold.
    tolerance: float | None = None
    #: For FP32 kernels that round a little more than most, such as Winograd's: the difference to
    #: allow at least, as a share of a tensor's peak. All checks stay those of an exact model.
    rounding: float = 0
    #: The form of Q/DQ that it needs: zero points of 0, and biases that stay in float.
    symmetric_int8: bool = False
    float_bias: bool = False
    #: Weights too stay in float, behind a pair of Q and DQ.
    float_weights: bool = False
    #: Its INT8 sums cannot saturate, so weights get all eight bits.
    full_range_int8: bool = False
    #: SiLU after an INT8 layer is rounded too, since a step in float is slow there.
    int8_silu: bool = False
    #: Each channel of an INT8 layer's input has its own scale, and depthwise layers stay in float.
    int8_per_channel: bool = False
    #: The layers that it can compute in INT8. None: all.
    int8_operators: frozenset[str] | None = None

    def makes(self, precision: str) -> bool:
        """Whether its own compiler makes that ``precision`` from the FP32 graph."""
        return self.quantizes or precision in self.own_precisions


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a task makes of a model and a request."""

    #: The model's description with the options applied. All later stages read this one.
    description: Mapping[str, Any]
    #: The inputs of the raw network, and the axes that they name.
    inputs: tuple[TensorSpec, ...]
    axes: Mapping[str, Axis] = field(default_factory=dict)
    #: Stand-ins for some ``axes``, with shorter lengths, where the usual ones are slow to run.
    short_axes: Mapping[str, Axis] = field(default_factory=dict)
    #: Batch sizes along the first axis of every input and output; None if there is no such axis.
    batch: Extent | None = None
    #: Inputs that the network is known to take, to trace it with. Without them it gets noise.
    example: Tensors | None = None
    #: Values taken from the model for options that the user left open, by option name.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def traced_axes(self) -> Mapping[str, Axis]:
        """The lengths at which an exporter runs the network."""
        return {**self.axes, **self.short_axes}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """All that is settled before export. Exporters, postprocessors and passes read it."""

    request: Request
    model: Model
    plan: Plan
    opset: int
    #: What all of the chosen backends can take.
    capabilities: Capabilities


@dataclass(frozen=True)
class FileLayout:
    """An output that is a single model file and ``<file>.manifest.json``, instead of a bundle."""

    model: Path
    #: Writes further files beside the verified model, before anything is moved into place.
    #: The manifest does not list them.
    add_files: Callable[[Bundle, Conversion], None] | None = None
    #: ``model`` names the backend's file. The graph is compiled and verified, and not kept.
    compiled: bool = False
