"""Where a top-down model's boxes come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

import graphport
from graphport.plugin import Request, RequestError
from graphport_vision._image_model import Array
from graphport_vision._pose.options import BoxOptions, DetectorOptions
from graphport_vision._pose.warp import whole

#: Gives an image's boxes [N, 4] and their scores.
Finder: TypeAlias = "Callable[[Array], tuple[Array, Array]]"

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, only the system's own kind can be subclassed


@dataclass(frozen=True)
class People:
    """An input whose boxes are known."""

    image: Array
    boxes: Array


class PersonFile(_Path):
    """An annotated image, which stands for one of its people in calibration and the budget."""

    box: Array | None = None


def finder(request: Request) -> Finder:
    boxes, options = request.read(BoxOptions).boxes, request.read(DetectorOptions)
    if options.detector is None:
        for name in options.model_fields_set:
            raise RequestError(
                f"--{name.replace('_', '-')} needs --detector.", "Give both, or neither."
            )
        if boxes is None:
            return lambda image: certain(whole(image))
        return lambda image: certain(np.array(boxes))
    if boxes is not None:
        raise RequestError("--boxes and --detector each say where the people are.", "Give one.")
    return _detector(graphport.Bundle(options.detector), options, request.threads)


def certain(boxes: Array) -> tuple[Array, Array]:
    rows = boxes.astype(np.float32).reshape(-1, 4)
    return rows, np.ones(len(rows), np.float32)


def _detector(bundle: graphport.Bundle, options: DetectorOptions, threads: int | None) -> Finder:
    if bundle.manifest.task != "detection":
        raise RequestError(
            f"--detector {bundle.path} is not a detector: its task is {bundle.manifest.task}.",
            "Give the bundle of a model that finds boxes.",
        )
    names = bundle.manifest.labels
    wanted = options.detector_class or (names[0] if len(names) == 1 else "person")
    labels = [label for label, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if not labels:
        raise RequestError(
            f"{bundle.path} has no class {wanted!r}.",
            f"Name one of its labels.txt with --detector-class, such as {names[0]!r}.",
        )
    predict = graphport.load(bundle, threads=threads)

    def find(image: Array) -> tuple[Array, Array]:
        found = predict(image).above(options.detector_score)
        has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
        taken = np.isin(found.labels, labels) & has_area
        return found.boxes[taken], found.scores[taken]

    return find
