"""What results with a score and a label for each entry share."""

from __future__ import annotations

from graphport_vision._image_model import Array


class Scored:
    scores: Array
    labels: Array
    class_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each entry."""
        known = self.class_names
        return [known[n] if n < len(known) else str(n) for n in self.labels.tolist()]
