from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from graphport_vision._image_model import Array
from graphport_vision._scored import Scored


@dataclass(frozen=True, eq=False)
class Detections(Scored):
    """What was found in one image, best first, in that image's pixels."""

    #: [N, 4]: x1, y1, x2, y2.
    boxes: Array
    scores: Array
    labels: Array
    #: [N, P, 2], where the model has them.
    keypoints: Array | None = None
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

    def above(self, score: float) -> Detections:
        """The detections from that score up."""
        keep = self.scores >= score
        keypoints = None if self.keypoints is None else self.keypoints[keep]
        return replace(
            self,
            boxes=self.boxes[keep],
            scores=self.scores[keep],
            labels=self.labels[keep],
            keypoints=keypoints,
        )

    def to_json(self) -> dict[str, Any]:
        columns = {
            "box": self.boxes.tolist(),
            "score": self.scores.tolist(),
            "label": self.labels.tolist(),
            "name": self.names,
        }
        if self.keypoints is not None:
            columns["keypoints"] = self.keypoints.tolist()
        return {
            "detections": [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
        }

    def lines(self) -> list[str]:
        return [
            f"{score:.3f}  {name}  [{', '.join(f'{side:.1f}' for side in box)}]"
            for score, name, box in zip(self.scores, self.names, self.boxes, strict=True)
        ] or ["nothing found"]
