"""Reading, verifying and drawing a depth map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import Request, RequestError, Tensors
from graphport_depth_estimation._description import DEPTH, Depth, DepthEstimator, DepthOptions
from graphport_depth_estimation._metrics import label_pairs, score_depth
from graphport_vision.tasks import MapsAdapter, Predict, leeway_of

#: A bundle stores a result at no more than this many points a side.
_RECORDED_SIDE = 96
#: As a share of the largest value. Bicubic resizing can enlarge the network's error.
_TOLERANCE = 1e-3


class DepthAdapter(MapsAdapter[DepthEstimator]):
    described = DepthEstimator
    maps = (DEPTH,)

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        self._scale = request.read(DepthOptions).depth_scale
        if self.model.preprocess.resize in ("cover", "crop-first"):
            raise RequestError(
                "This pre-processing crops, so no depth map would cover the whole image.",
                "Stretch or pad the image instead.",
            )

    def interpret(self, outputs: Tensors, sample: Tensors) -> Depth:
        depth, (height, width) = outputs[DEPTH][0], sample["pixels"].shape[:2]
        x1, y1, x2, y2 = sample["content"].tolist()
        if (x2 - x1, y2 - y1) != (width, height):
            depth = _resized(depth, height, width)[y1:y2, x1:x2]
        return Depth(_resized(depth, *sample["original_size"].tolist()), self.model.kind)

    def record(self, result: Depth, maps: Tensors, sample: Tensors) -> Tensors:
        step = -(-max(result.depth.shape) // _RECORDED_SIDE)
        return {DEPTH: result.depth[::step, ::step].copy(), "size": np.array(result.depth.shape)}

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        if not np.array_equal(expected["size"], actual["size"]):
            return 0, f"the depth map is {actual['size'].tolist()}, not {expected['size'].tolist()}"
        gap, largest = np.abs(actual[DEPTH] - expected[DEPTH]).max(), np.abs(expected[DEPTH]).max()
        if not gap <= _TOLERANCE * leeway_of(sample) * largest:
            return 0, f"the depth is off by {gap:.3g}, where its largest value is {largest:.3g}"
        return int(np.count_nonzero(expected[DEPTH])), None

    def recorded_result(self, record: Tensors) -> Depth:
        return Depth(record[DEPTH], self.model.kind)

    def draw(self, picture: Image.Image, result: Depth) -> None:
        """Near is bright."""
        nearness = np.nan_to_num(-result.depth if result.kind == "metric" else result.depth)
        levels = 255 * (nearness - nearness.min()) / max(float(np.ptp(nearness)), 1e-12)
        colours = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_INFERNO)
        picture.paste(Image.fromarray(colours[..., ::-1].copy()).resize(picture.size))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(label_pairs(folder, annotations))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return score_depth(predict, label_pairs(images, annotations), self._scale)


def _resized(depth: Any, height: int, width: int) -> Any:
    return cv2.resize(depth, (width, height), interpolation=cv2.INTER_CUBIC)
