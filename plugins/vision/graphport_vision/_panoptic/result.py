from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphport_vision._image_model import Array


@dataclass(frozen=True, eq=False)
class Segments:
    """One image, cut into objects (things) and kinds of background (stuff)."""

    #: int32 [height, width] of the original image: each pixel's segment, or -1 for none.
    mask: Array
    #: The class of each segment, and whether that is a thing.
    labels: Array
    is_thing: Array
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        known = self.class_names
        return [known[n] if n < len(known) else str(n) for n in self.labels.tolist()]

    def areas(self) -> list[int]:
        """The number of pixels of each segment."""
        import numpy as np  # not at the top, since every command imports this package

        return list(map(int, np.bincount(self.mask.ravel() + 1, minlength=len(self) + 1)[1:]))

    def to_json(self) -> dict[str, Any]:
        """The mask is given as runs of one segment, row by row."""
        import numpy as np

        pixels = self.mask.ravel()
        starts = np.flatnonzero(np.diff(pixels, prepend=-2))
        keys = ("label", "name", "is_thing", "pixels")
        columns = (self.labels.tolist(), self.names, self.is_thing.tolist(), self.areas())
        return {
            "segments": [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)],
            "mask": {
                "size": list(self.mask.shape),
                "segments": pixels[starts].tolist(),
                "lengths": np.diff(starts, append=pixels.size).tolist(),
            },
        }

    def lines(self) -> list[str]:
        rows = sorted(zip(self.areas(), self.names, strict=True), reverse=True)
        return [f"{area / self.mask.size:6.1%}  {name}" for area, name in rows] or ["nothing found"]
