"""The records of the table of layers, and its bytes. engine/table.h has the same records."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Stored bundles hold tables of this version, so every later engine must read it.
_MAGIC, _VERSION = b"GPNV", 1


class Kind(enum.IntEnum):
    INPUT, CONVOLUTION, DEPTHWISE, MAX_POOL, AVERAGE_POOL, MEAN, UPSAMPLE, COPY, ATTENTION = range(
        9
    )


class Activation(enum.IntEnum):
    CLIP, LEAKY, SIGMOID, SILU, HARD_SWISH = range(5)


class Task(enum.IntEnum):
    TENSORS, CLASSIFICATION, DETECTION = range(3)


class Window(NamedTuple):
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


class View(NamedTuple):
    """Some channels of a layer's output."""

    layer: Layer
    first: int
    channels: int
    is_bytes: bool = False


@dataclass(eq=False)
class Layer:
    kind: Kind
    channels: int
    sources: Sequence[View] = ()
    rows: Window = field(default_factory=Window)
    columns: Window = field(default_factory=Window)
    ceil_mode: bool = False
    counts_padding: bool = False
    #: In the engine's order.
    weights: NDArray[Any] | None = None
    activation: Activation = Activation.CLIP
    low: float = -math.inf
    high: float = math.inf
    residual: View | None = None
    residual_is_last: bool = False
    has_floats: bool = False
    has_bytes: bool = False
    level: int = -1
    radius: int = 0

    def __post_init__(self) -> None:
        self.scale, self.bias = np.ones(self.channels), np.zeros(self.channels)
        #: The grid of its bytes. The factor is 0 for a channel that nothing reads as bytes.
        self.factor, self.zero = np.zeros(self.channels), np.zeros(self.channels)

    @property
    def reads(self) -> list[View]:
        return [*self.sources, *filter(None, [self.residual])]


@dataclass(frozen=True)
class Resizing:
    filter: int = 0
    fit: int = 0
    placement: int = 0
    enlarges: bool = True
    size: tuple[int, ...] = (0, 0)
    goal: tuple[int, ...] = (0, 0)
    multiple: int = 0
    least_size: tuple[int, ...] = (0, 0)
    padding: tuple[int, ...] = (0, 0, 0)


@dataclass(frozen=True)
class Head:
    task: Task = Task.TENSORS
    scoring: int = 0
    logits: View | None = None
    classes: int = 0
    keypoints: int = 0
    has_keypoint_scores: bool = False
    coder: int = 0
    bins: int = 1
    means: tuple[float, ...] = (0.0,) * 4
    stds: tuple[float, ...] = (1.0,) * 4
    log_limit: float = math.inf
    clip_margin: int = -1
    least_gate: float = 0.0
    score_threshold: float = 0.0
    factor_threshold: float = 0.0
    best_class_only: bool = False
    before_factor: bool = False
    limit: int = 0
    limit_per_level: bool = False
    drop_empty_boxes: bool = False
    max_candidates: int = 0
    iou_threshold: float = 1.0
    across_classes: bool = False
    extent_offset: int = 0
    max_detections: int = 0
    clip_to_image: bool = False
    clip_keypoints: bool = False


@dataclass(frozen=True)
class Level:
    stride: int
    priors: Sequence[Sequence[float]]
    #: The map that shows which cells can hold a candidate.
    gate: View
    #: The scores, boxes, factors, keypoints and keypoint scores.
    maps: Sequence[View | None]


@dataclass(frozen=True)
class Table:
    input_channels: int
    layers: Sequence[Layer]
    outputs: Sequence[View]
    resizing: Resizing = field(default_factory=Resizing)
    head: Head = field(default_factory=Head)
    levels: Sequence[Level] = ()

    def to_bytes(self) -> bytes:
        places = {layer: place for place, layer in enumerate(self.layers)}
        body = b"".join(_encoded(each, places) for each in self._records())
        words = np.frombuffer(body, "<u4")
        sums = words.sum(dtype=np.uint32), words.cumsum(dtype=np.uint32).sum(dtype=np.uint32)
        return _MAGIC + struct.pack("<iII", _VERSION, *sums) + body

    def _records(self) -> Iterator[Any]:
        yield self.input_channels, len(self.layers), len(self.levels), len(self.outputs)
        for layer in self.layers:
            yield layer.kind, layer.channels, layer.rows, layer.columns, layer.ceil_mode
            yield layer.counts_padding, layer.activation, float(layer.low), float(layer.high)
            yield layer.residual, layer.residual_is_last, layer.has_floats, layer.has_bytes
            yield layer.level, layer.radius, len(layer.sources), layer.sources
            yield np.array([layer.scale, layer.bias, layer.factor, layer.zero], "<f4")
            yield () if layer.weights is None else layer.weights
        for record in (self.resizing, self.head):
            for each in fields(record):
                value = getattr(record, each.name)
                yield np.array(value, "<f4") if "float" in str(each.type) else value
        for level in self.levels:
            yield level.stride, len(level.priors), level.gate, level.maps
            yield np.array(level.priors, "<f4")
        yield self.outputs


def _encoded(value: Any, places: Mapping[Layer, int]) -> bytes:
    """Each number takes four bytes. None is a view of nothing."""
    match value:
        case None:
            return _encoded((-1, 0, 0, 0), places)
        case View(layer, first, channels, is_bytes):
            return _encoded((places[layer], is_bytes, first, channels), places)
        case np.ndarray():
            return value.tobytes() + bytes(-value.nbytes % 4)
        case tuple() | list():
            return b"".join(_encoded(each, places) for each in value)
    return struct.pack("<f" if isinstance(value, float) else "<i", value)
