from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphport_vision._image_model import Array


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The class of each pixel of one image."""

    #: Labels, int32 [height, width] of the original image.
    mask: Array
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

    def areas(self) -> dict[int, int]:
        """The number of pixels of each label that occurs, largest first."""
        import numpy as np  # not at the top, since every command imports this package

        counts = np.bincount(self.mask.ravel())
        order = np.argsort(-counts, kind="stable").tolist()
        return {label: int(counts[label]) for label in order if counts[label]}

    def name(self, label: int) -> str:
        return self.class_names[label] if label < len(self.class_names) else str(label)

    def to_json(self) -> dict[str, Any]:
        """The mask is given as runs of one label, row by row."""
        import numpy as np

        pixels = self.mask.ravel()
        starts = np.flatnonzero(np.diff(pixels, prepend=-1))
        return {
            "classes": [
                {"label": label, "name": self.name(label), "pixels": count}
                for label, count in self.areas().items()
            ],
            "mask": {
                "size": list(self.mask.shape),
                "labels": pixels[starts].tolist(),
                "lengths": np.diff(starts, append=pixels.size).tolist(),
            },
        }

    def lines(self) -> list[str]:
        return [
            f"{count / self.mask.size:6.1%}  {self.name(label)}"
            for label, count in self.areas().items()
        ]
