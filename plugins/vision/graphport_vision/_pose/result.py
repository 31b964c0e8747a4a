from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from graphport_vision._image_model import Array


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
        """The poses whose boxes have that score or more."""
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
