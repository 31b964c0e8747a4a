"""What a file's metadata, or a file beside it, says about the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

AS_IT_IS = "--loader onnx converts the file as it is, for arrays and not images."
LETTERBOX: Mapping[str, Any] = {
    "resize": "fit-scaled",
    "placement": "center",
    "pad_value": (114, 114, 114),
}


@dataclass(frozen=True, kw_only=True)
class Facts:
    #: What messages call the place that they come from.
    origin: str = "the flags"
    task: str | None = None
    layout: str | None = None
    #: Keys of ``Preprocess`` and of ``Selection``.
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    selection: Mapping[str, Any] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    #: Each candidate has this many keypoints, and values for each.
    keypoints: tuple[int, int] = (0, 0)
    keypoint_names: tuple[str, ...] = ()
    masks: bool = False
    #: A file does not say which sizes its dynamic axes take. Nearly all take multiples of this.
    stride: int = 32
    #: A dynamic batch is right only up to this size.
    largest_batch: int | None = None
    files: tuple[Path, ...] = ()
