from __future__ import annotations

from dataclasses import dataclass
from itertools import compress
from typing import Any

from graphport_vision._image_model import Array


@dataclass(frozen=True, eq=False)
class TextRegions:
    """Where one image has text, best first, in that image's pixels."""

    #: Each is [points, 2]: x, y.
    polygons: tuple[Array, ...]
    scores: Array

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> TextRegions:
        keep = self.scores >= score
        return TextRegions(tuple(compress(self.polygons, keep)), self.scores[keep])

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.polygons, self.scores.tolist(), strict=True)
        return {"regions": [{"polygon": each.tolist(), "score": score} for each, score in rows]}

    def lines(self) -> list[str]:
        return [
            f"{score:.3f}  {len(each)} points in "
            f"[{', '.join(f'{side:.1f}' for side in (*each.min(0), *each.max(0)))}]"
            for each, score in zip(self.polygons, self.scores, strict=True)
        ] or ["nothing found"]


@dataclass(frozen=True, eq=False)
class Text:
    """What one image says."""

    text: str
    #: Of each character. A token for an unknown one counts as one.
    scores: Array

    @property
    def score(self) -> float:
        """The mean of the scores; 0 for no text."""
        return float(self.scores.mean()) if len(self.scores) else 0.0

    def to_json(self) -> dict[str, Any]:
        return {"text": self.text, "score": self.score, "scores": self.scores.tolist()}

    def lines(self) -> list[str]:
        return [f"{self.score:.3f}  {self.text}" if self.text else "nothing found"]
