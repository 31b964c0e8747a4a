from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphport_vision._description import Array
from graphport_vision._detection.description import Detections


@dataclass(frozen=True, eq=False)
class RotatedDetections(Detections):
    """Its ``boxes`` are [N, 5]: centre x, centre y, width, height, and radians clockwise."""

    @property
    def corners(self) -> Array:
        """[N, 4, 2], clockwise."""
        from graphport_vision._detection.boxes import corners

        return corners(self.boxes)

    def to_json(self) -> dict[str, Any]:
        rows = zip(super().to_json()["detections"], self.corners.tolist(), strict=True)
        return {"detections": [{**row, "corners": corners} for row, corners in rows]}

    def lines(self) -> list[str]:
        return [
            f"{score:.3f}  {name}  at {x:.1f}, {y:.1f}  {width:.1f} x {height:.1f}  {angle:.3f} rad"
            for score, name, (x, y, width, height, angle) in zip(
                self.scores, self.names, self.boxes, strict=True
            )
        ] or ["nothing found"]
