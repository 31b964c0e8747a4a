"""The flags that this plugin owns."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, field_validator

from graphport.plugin import Options, Request, option

Shape = tuple[int, ...]

_SHAPE = r"[0-9]{1,9}(?:x[0-9]{1,9})*"
_UNITS = {"": 20, "b": 0, "k": 10, "m": 20, "g": 30}


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


@dataclass(frozen=True)
class Bounds:
    """The lengths of an axis, or the shapes of an input, that an engine is built for."""

    name: str
    low: Shape
    opt: Shape | None
    high: Shape

    @classmethod
    def parse(cls, value: object) -> Bounds:
        """Read ``NAME=MIN..MAX`` or ``NAME=MIN..OPT..MAX``."""
        if isinstance(value, Bounds):
            return value
        name, _, text = str(value).rpartition("=")
        match = re.fullmatch(
            rf"({_SHAPE})(?:\.\.({_SHAPE}))?\.\.({_SHAPE})", "".join(text.lower().split())
        )
        if not (name.strip() and match):
            raise ValueError("write it as texts=1..80, or as images=1x3x64x64..1x3x640x640")
        shapes = [_shape(part) for part in match.groups() if part]
        if len(set(map(len, shapes))) > 1:
            raise ValueError("its shapes differ in their number of axes")
        if any(list(side) != sorted(side) or side[0] < 1 for side in zip(*shapes, strict=True)):
            raise ValueError("each axis needs 1 <= min <= opt <= max")
        return cls(name.strip(), shapes[0], shapes[1] if match[2] else None, shapes[-1])

    def __str__(self) -> str:
        shapes = filter(None, (self.low, self.opt, self.high))
        return f"{self.name}={'..'.join(map(shape_text, shapes))}"


def _bytes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmg])i?b?|(b))?", str(value).lower())
    size = int(float(match[1]) * 2 ** _UNITS[match[2] or match[3] or ""]) if match else -1
    if not 0 <= size < 2**63:
        raise ValueError("give a size such as 512M or 2G; a bare number is in MiB")
    return size


def _sides(value: object) -> Shape:
    text = shape_text(tuple(value)) if isinstance(value, tuple | list) else str(value).lower()
    if not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})?", text):
        raise ValueError("give 640 or 480x640")
    return (_shape(text) * 2)[:2]


_BoundsText = Annotated[
    Bounds, PlainValidator(Bounds.parse), PlainSerializer(lambda value: str(value))
]
_Bytes = Annotated[int, PlainValidator(_bytes), PlainSerializer(lambda size: f"{size}B")]
_Sides = Annotated[Shape, PlainValidator(_sides), PlainSerializer(shape_text)]


class EngineOptions(Options):
    """What shapes an engine. A bundle passes these on to what is made from it."""

    opt_size: _Sides | None = option(
        None, "Size that the engine is tuned for. Default: the model's.", metavar="HxW"
    )
    opt_batch: int | None = option(
        None, "Batch that the engine is tuned for. Default: the smallest.", metavar="N", ge=1
    )
    profile: tuple[_BoundsText, ...] = option(
        (),
        "Bounds of an axis (texts=1..80) or shapes of an input, where --size and --batch do not "
        "give them; repeat for several.",
        metavar="NAME=MIN..OPT..MAX",
    )
    workspace: _Bytes | None = option(
        None, "Limit of the engine's workspace memory, such as 2G. 0 is no limit.", metavar="SIZE"
    )
    optimization_level: int | None = option(
        None, "How long TensorRT searches, from 0 to 5. Default: 3.", metavar="N", ge=0, le=5
    )
    tf32: bool | None = option(
        False, "Let FP32 layers round to TF32. Verification still uses the limits of FP32."
    )
    version_compatible: bool | None = option(
        False, "Make an engine that later releases of this major version load."
    )
    hardware_compatibility: Literal["none", "ampere-plus", "same-compute-capability"] = option(
        "none", "Which other GPUs the engine must run on."
    )
    target_gpu: tuple[str, ...] = option(
        (),
        "For TensorRT-RTX: a GPU to build for, such as sm89 or current; repeat for several.",
        metavar="NAME",
    )
    efficient_nms: bool | None = option(
        False, "Do NMS with the EfficientNMS_TRT plugin, which only TensorRT can run."
    )

    @field_validator("profile", "target_gpu", mode="before")
    @classmethod
    def _cleared(cls, values: Any) -> Any:
        """The word "none" takes back what a source bundle passes on."""
        return () if values in (["none"], ("none",)) else values


class BuildOptions(Options):
    """What holds for one build on one machine."""

    tensorrt_version: str | None = option(
        None,
        "The TensorRT to build with or to prepare for: 8.6, 10.3, 11 or rtx. Default: the "
        "installed one.",
        metavar="VERSION",
    )
    timing_cache: Path | None = option(
        None, "File that keeps TensorRT's timings, to shorten later builds.", metavar="FILE"
    )

    @field_validator("tensorrt_version", mode="before")
    @classmethod
    def _version(cls, value: object) -> str | None:
        if value is None:
            return None
        text = str(value).strip().lower()
        if not re.fullmatch(r"rtx|(rtx-)?[0-9]{1,3}(\.[0-9]{1,4}){0,3}", text):
            raise ValueError("give a release such as 8.6, 10.3 or 11, or rtx")
        return text


class NameOptions(Options):
    engine_name: str | None = option(
        None,
        "Name of the engine's file, ending in .engine, .plan or .trt. Default: model.engine.",
        metavar="NAME",
        pattern=r"^\w[\w.+-]*\.(engine|plan|trt)$",
    )


class MachineOptions(Options):
    commands = ("convert", "load", "run", "verify", "eval")
    run_code = ("tensorrt_plugin",)

    device_id: int = option(0, "The GPU that TensorRT uses, from 0.", metavar="N", ge=0, le=1023)
    tensorrt_plugin: tuple[Path, ...] = option(
        (), "A library of TensorRT plugins to load; repeat for several.", metavar="FILE"
    )
    tensorrt_log: Literal["error", "warning", "info", "verbose"] | None = option(
        None, "Show TensorRT's own log, down to this level."
    )


class TrustOptions(Options):
    commands = ("load", "run", "verify", "eval")

    trust_engine: bool = option(
        False, "Load a version-compatible engine, and so run the code that it holds."
    )


class ReplayOptions(Options):
    commands = ("verify",)

    trtexec_outputs: Path | None = option(
        None, "Folder that a prepared bundle's script filled on the target.", metavar="DIR"
    )


def explicit(request: Request) -> Request:
    """The options that the user gave. A bundle's own must not name a library or a file."""
    return Request(request.given)
