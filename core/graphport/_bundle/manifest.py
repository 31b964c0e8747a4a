"""``manifest.json``: what a bundle says about itself."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from graphport._options import ExtentText
from graphport._support.files import read_json
from graphport._support.messages import RequestError, UnavailableError

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: Arrays by name.
Tensors: TypeAlias = Mapping[str, "NDArray[Any]"]
#: Format 2 is format 1 with external data. A bundle without any says 1, which older releases read.
PLAIN_FORMAT, FORMAT_VERSION = 1, 2
#: The key of the ONNX metadata entry that repeats the interface.
METADATA_KEY = "graphport"
SEAL = "manifest_sha256"
#: Stands for a path of the user's.
HIDDEN = "(private)"
_MOST_BYTES = 2**26


def _inside(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or re.search(r"[\\\0]|^.:", name):
        raise ValueError("must be a plain path inside the bundle")
    return name


InnerPath = Annotated[str, AfterValidator(_inside)]


class Stored(BaseModel):
    """A value that goes into the manifest."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class TensorSpec(Stored):
    """An input or output of a graph. A string in the shape names an axis that varies."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    meaning: str = ""

    def shape_at(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(lengths[dim] if isinstance(dim, str) else dim for dim in self.shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} [{', '.join(map(str, self.shape))}]"


class Axis(Stored):
    """An input axis that varies."""

    extent: ExtentText
    #: The usual length. The network is traced at it, unless the plan has a shorter one.
    traced: int
    #: Other lengths to try. Far from the first, so that all that depends on the axis changes too.
    others: tuple[int, ...]


class TensorMap(Stored):
    """How a backend's own file has one of the graph's inputs or outputs."""

    name: str
    backend_name: str
    #: The graph's axes in the backend's order, such as (0, 2, 3, 1) for NHWC. Empty: the same.
    permutation: tuple[int, ...] = ()


class Interface(Stored):
    """All that is needed to use the model. The ONNX file carries a copy."""

    format_version: int
    name: str
    task: str
    description: dict[str, Any]
    labels: tuple[str, ...]
    contract: str | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axes: dict[str, Axis]
    batch: ExtentText | None
    opset: int
    precision: str


class Check(Stored):
    """The outcome of one check. ``detail`` says what was measured, or why nothing was."""

    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str
    backend: str | None = None
    #: For a check that was not run, and that better input would decide: what to give.
    #: A conversion then fails.
    needs: str | None = None


class Assumption(Stored):
    """A setting that changes the results, and that can be neither read nor checked."""

    #: Such as "normalisation".
    setting: str
    #: The guess, in words.
    value: str
    #: A sentence that says how the user can state it.
    fix: str

    def __str__(self) -> str:
        return f"{self.setting}: {self.value}"


class SourceInfo(Stored):
    name: str
    loader: str
    #: Hash of the weights' file, and of every file that was read, by name.
    sha256: str | None
    files: dict[str, str]


class Setting(Stored):
    value: Any
    origin: Literal["user", "model", "default"]


class BackendInfo(Stored):
    name: InnerPath
    #: Its options, which also hold when the bundle is run.
    options: dict[str, Any]
    #: True if the bundle holds what its compiler needs, and not what the compiler makes.
    prepared_only: bool = False
    #: What the backend recorded about its files, such as the compiler's version.
    built: dict[str, Any] = Field(default_factory=dict)
    #: Where its files have names, an order or layouts of their own: inputs, and then outputs.
    tensors: tuple[TensorMap, ...] = ()


class Measurement(Stored):
    """The metric of the FP32 model and of the reduced one, on the same inputs."""

    #: The backend that ran the reduced model, and whether its rounding was emulated there.
    backend: str
    emulated: bool = False
    metric: str
    #: labels: the user's. estimate: stand-ins for labels. outputs: the FP32 model's tensors.
    basis: Literal["labels", "estimate", "outputs"]
    before: float
    after: float
    #: ``before`` less ``after``, plus ``correction``.
    drop: float
    #: The drop's 95% interval. None for too few inputs, and for the shipped examples.
    interval: tuple[float, float] | None
    inputs: int
    #: How many candidates were measured on these inputs, and what is added to the drop for that:
    #: the one that passes is likely to be one that was lucky.
    candidates: int = 1
    correction: float = 0
    #: Beside a drop that labels gave, the estimate made without them.
    estimate: float | None = None


class Attempt(Stored):
    """A candidate that was measured on the holdout."""

    method: str
    share: float
    drop: float


class Budget(Stored):
    """How the network was reduced, and what that cost."""

    max_drop: float
    method: str
    calibration_samples: int
    #: The percentage of the multiply-accumulates that are at the reduced precision. None if
    #: the backend's compiler has decided that.
    share: float | None
    #: The layers that stay in FP32, each with the reason.
    float_layers: dict[str, str]
    #: Of the delivered graph. Empty if the budget was not run.
    measurements: tuple[Measurement, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    #: For ``verify``: by step and stored case, how far the model was from the source when the
    #: budget held, and the limit where that is not known.
    gaps: dict[str, dict[str, float]] = Field(default_factory=dict)
    tolerance: float


class Candidate(Stored):
    """A way to convert the source that tuning has tried."""

    backend: str
    precision: str
    #: The task's options that it adds to the user's.
    options: dict[str, Any]
    outcome: Literal["chosen", "slower", "over budget", "not supported", "failed", "out of time"]
    #: From a decoded input to its result, while the machine is quiet.
    milliseconds: float | None
    detail: str
    #: Against the plain FP32 conversion. None if it was only timed, or can lose nothing.
    measured: Measurement | None


class Tuning(Stored):
    cpu: str
    #: The bundle runs with these unless others are asked for.
    threads: int | None
    max_drop: float
    seconds: int
    #: The fastest first.
    candidates: tuple[Candidate, ...]


def _as_written(schema: dict[str, Any]) -> None:
    formats = {"type": "integer", "minimum": PLAIN_FORMAT, "maximum": FORMAT_VERSION}
    schema["properties"] |= {"format_version": formats, SEAL: {"type": "string"}}
    schema["required"].append(SEAL)


class Manifest(Interface):
    model_config = ConfigDict(json_schema_extra=_as_written)

    source: SourceInfo
    #: The source of the first conversion, if this bundle was made from another.
    original_source: SourceInfo | None
    backends: tuple[BackendInfo, ...]
    options: dict[str, Setting]
    steps: tuple[str, ...]
    tools: dict[str, str]
    #: The graph, the raw FP32 network, and the source's stored results.
    model: InnerPath
    network: InnerPath | None
    evidence: InnerPath | None
    #: Further files that the task reads, such as a text encoder.
    assets: tuple[InnerPath, ...] = ()
    #: SHA-256 of every file but the manifest.
    files: dict[InnerPath, str]
    #: SHA-256 of a script's further files. The model does not need them; a later run replaces
    #: them only if they are unchanged.
    further_files: dict[InnerPath, str] = Field(default_factory=dict)
    #: None at the source's precision, and where a compiler's work could not be measured.
    budget: Budget | None = None
    #: None unless ``tune`` chose the bundle.
    tuning: Tuning | None = None
    #: What the source's own network computes in.
    source_precision: str = "fp32"
    checks: tuple[Check, ...]
    #: The guesses that the user has accepted, in this conversion or an earlier one.
    assumptions: tuple[Assumption, ...] = ()
    notes: tuple[str, ...]

    def changed_by(self, kind: str, name: str) -> bool:
        """Whether the step of that ``kind``, such as "pass", and ``name`` changed the graph."""
        return step_entry(kind, name) in self.steps


def step_entry(kind: str, name: str) -> str:
    return f"{kind}: {name}"


def write_manifest(path: Path, manifest: Manifest) -> None:
    data = manifest.model_dump(mode="json")
    text = json.dumps({**data, SEAL: _seal(data)}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _seal(data: dict[str, Any]) -> str:
    """A hash of all that the files' own hashes do not cover. It shows edits, not forgery."""
    content = {key: value for key, value in data.items() if key not in (SEAL, "files")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(path: Path) -> tuple[Manifest, bool]:
    """The manifest, and whether it is as it was written."""
    data = read_json(path, _MOST_BYTES)
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnavailableError(
            f"{path} has format {version}, and this graphport reads up to {FORMAT_VERSION}.",
            "Upgrade graphport, or convert the source again with this version.",
        )
    fix = "Copy the bundle again, or convert the source again."
    try:
        manifest = Manifest.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        cause = f"{path} is not a valid manifest ({place}: {first['msg']})."
        raise RequestError(cause, fix) from error
    named = {manifest.model, manifest.network, manifest.evidence, *manifest.assets} - {None}
    if not manifest.backends or not named <= set(manifest.files):
        raise RequestError(f"{path} does not list the bundle's backends and files.", fix)
    return manifest, data.get(SEAL) == _seal(data)
