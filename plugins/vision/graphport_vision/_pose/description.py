"""Pose models as data, what their sources show for verification, and their result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from graphport.plugin import Tensors
from graphport_onnx import Data
from graphport_vision._description import Array, ImageModel
from graphport_vision._detection.description import Detector
from graphport_vision._names import KEYPOINT_SCORES as KEYPOINT_SCORES, KEYPOINTS as KEYPOINTS

HEATMAPS, SIMCC_X, SIMCC_Y = "heatmaps", "simcc_x", "simcc_y"

_Positive = Annotated[float, Field(gt=0)]


class Skeleton(Data):
    """What is known of the keypoints beside their names, which are the model's labels."""

    #: The pairs that are drawn joined.
    links: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    #: COCO's spread of each, as a share of the object's size. Empty if the data set has none.
    sigmas: tuple[_Positive, ...] = ()


#: COCO's 17 keypoints of a person, with the figures of its keypoint task.
_COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side}_{part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_COCO_SIGMAS = (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089)
_COCO_SKELETON = Skeleton(
    links=(
        *((0, 1), (0, 2), (1, 2), (5, 6), (11, 12), (5, 11), (6, 12)),
        *((start, start + 2) for start in (1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 14)),
    ),
    sigmas=(0.026, *(sigma for sigma in _COCO_SIGMAS for _ in range(2))),
)


class Warp(Data):
    """How a box becomes the input, in place of the pre-processing's ``resize``.

    The box grows about its centre, by ``padding`` and then to the input's shape. OpenCV's bilinear
    ``warpAffine`` takes that area to the input.
    """

    padding: _Positive = 1.0
    #: UDP: the area's far sides land on the input's last pixels, and not just past them.
    align_corners: bool = False


class Codec(Data):
    """From a top-down network's maps to keypoints.

    A keypoint starts at its map's highest cell, or at (-1, -1) if that is not above 0.
    """

    #: quarter: it moves a quarter of a cell towards the higher neighbour.
    #: megvii: the same on the blurred map, and half a cell more; the score is value / 255 + 0.5.
    #: dark, udp: it takes one of Newton's steps on the logarithm of the blurred map.
    #: simcc: there is a vector for each axis; the lower of the two peaks is the score.
    kind: Literal["quarter", "megvii", "dark", "udp", "simcc"]
    #: A cell's width and height in the input's pixels.
    cell: tuple[_Positive, _Positive]
    #: The side of the Gaussian kernel, whose spread is OpenCV's default.
    blur: PositiveInt = 1

    @property
    def maps(self) -> tuple[str, ...]:
        return (SIMCC_X, SIMCC_Y) if self.kind == "simcc" else (HEATMAPS,)


class TopDownPose(ImageModel):
    """The description of a model whose task is "pose". Its labels name the keypoints.

    Its outputs are "heatmaps" [B, K, h, w], or "simcc_x" [B, K, w] and "simcc_y" [B, K, h]. Its
    reference is called with a BGR image and a box, and gives a ``PoseTrace``.
    """

    final_operators = frozenset({"ArgMax"})

    warp: Warp
    codec: Codec
    skeleton: Skeleton = Field(default_factory=Skeleton)
    #: For information: the network also looks at the mirrored input, and gives the mean.
    flip_test: bool = False


class OneStagePose(Detector):
    """The description of a model whose task is "one-stage-pose". Its labels name the keypoints.

    It is a detector of one class with keypoints and their scores, either for each candidate or
    as its ``Rows.kept``.
    """

    module_outputs = ()

    #: In place of the pre-processing's ``resize``, ``warpAffine`` fits the image into the input's
    #: middle.
    warps: bool = True
    skeleton: Skeleton = Field(default_factory=Skeleton)


def as_pose_model(detector: Detector, names: Sequence[str] = ()) -> dict[str, Any]:
    """The ``task``, ``description`` and ``labels`` of a ``Model`` that finds poses.

    Seventeen keypoints are taken to be COCO's. Others get equal sigmas that add up to 1.

    Args:
        detector: It has one class, and keypoints with scores for each candidate.
        names: Of the keypoints, if the source has them.
    """
    count = detector.decoding.keypoints
    skeleton, labels = Skeleton(sigmas=(1 / count,) * count), tuple(map(str, range(count)))
    if count == len(_COCO_KEYPOINTS):
        skeleton, labels = _COCO_SKELETON, _COCO_KEYPOINTS
    return {
        "task": "one-stage-pose",
        "description": OneStagePose(**dict(detector), warps=False, skeleton=skeleton).as_json(),
        "labels": tuple(map(str, names)) if len(names) == count else labels,
    }


@dataclass(frozen=True)
class PoseTrace:
    """One box's way through the source. Arrays have a batch axis of length 1."""

    input: Array
    maps: Tensors
    #: The source's own answer, in the pixels of the original image.
    poses: Poses


@dataclass(frozen=True, eq=False)
class Poses:
    """The people in one image, or the animals, hands or faces, in that image's pixels."""

    #: [N, 4]: x1, y1, x2, y2.
    boxes: Array
    #: [N]: of the boxes. It is 1 for those that the user gave.
    scores: Array
    #: [N, K, 2]: x, y.
    keypoints: Array
    #: [N, K]: a top-down model's peaks, or the chances of being visible from a one-stage model.
    keypoint_scores: Array
    keypoint_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> Poses:
        """The poses whose boxes have that score or more.

        Args:
            score: The lowest that is kept.
        """
        keep = self.scores >= score
        kept: dict[str, Any] = {name: array[keep] for name, array in self.arrays().items()}
        return replace(self, **kept)

    def arrays(self) -> dict[str, Array]:
        """The fields that have a row for each pose."""
        return {name: value for name, value in vars(self).items() if name != "keypoint_names"}

    def to_json(self) -> dict[str, Any]:
        names = ("box", "score", "keypoints", "keypoint_scores")
        rows = zip(*(array.tolist() for array in self.arrays().values()), strict=True)
        return {
            "keypoint_names": list(self.keypoint_names),
            "poses": [dict(zip(names, row, strict=True)) for row in rows],
        }

    def lines(self) -> list[str]:
        names = self.keypoint_names or tuple(map(str, range(self.keypoints.shape[1])))
        width, lines = max(map(len, names)), []
        for box, score, points, peaks in zip(*self.arrays().values(), strict=True):
            lines.append(f"{score:.3f}  [{', '.join(f'{side:.1f}' for side in box)}]")
            lines += [
                f"  {peak:.3f}  {name:<{width}}  {x:.1f}, {y:.1f}"
                for name, (x, y), peak in zip(names, points, peaks, strict=True)
            ]
        return lines or ["nothing found"]
