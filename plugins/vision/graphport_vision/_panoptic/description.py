"""The two kinds of panoptic model, whose labels start with things, and their result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt

from graphport_onnx import Selection
from graphport_vision._description import Array, Labelled, MapsModel
from graphport_vision._detection.description import Detector, DetectorTrace

QUERY_LOGITS, QUERY_MASKS, MASK_FEATURES = "query_logits", "query_masks", "mask_features"
STUFF_LOGITS = "stuff_logits"


class QuerySegmenter(MapsModel):
    """Each query has a class and a mask. A pixel goes to the highest product of their chances.

    The outputs are "query_logits" [B, Q, classes + 1], whose last is for no object, and the logits
    "query_masks" [B, Q, h, w], which span the input. The reference is called with a BGR image, a
    ``Canvas`` and the score threshold, and gives a ``MapsTrace``. Its ``replay`` gets, by the
    names of ``attention``, the cells that are left out.
    """

    things: NonNegativeInt
    #: A query takes part with a score above this.
    score_threshold: float
    #: It is dropped if it wins fewer pixels than this share of those where its logit is from 0 up.
    least_share: float
    #: It gets only those of the pixels that it wins.
    inside_only: bool = False
    #: The network has the second input "image_sizes".
    image_sizes: bool = False
    #: So many times, each query attends only to the cells where its mask so far has a logit from
    #: 0 up. The network then also gives "mask_features", and those logits [B, Q, cells].
    choices: NonNegativeInt = 0

    @property
    def attention(self) -> tuple[str, ...]:
        return tuple(f"attention_{layer}" for layer in range(self.choices))

    @property
    def maps(self) -> tuple[str, ...]:
        return (QUERY_LOGITS, QUERY_MASKS, *(MASK_FEATURES,) * bool(self.choices), *self.attention)


class StackedSegmenter(Detector):
    """A detector's masks are laid, best first, over the best of "stuff_logits" [B, S + 1, h, w].

    Those span the input, and their last class is for no stuff. The reference gives a
    ``StackedTrace``.
    """

    module_outputs = ()

    #: A mask is dropped if more than this share of it is taken.
    most_overlap: float
    #: Stuff with fewer pixels of the original image is dropped.
    least_stuff: NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class StackedTrace(DetectorTrace):
    #: Finishes the whole prediction.
    merge: Callable[[Selection], Segments]


@dataclass(frozen=True, eq=False)
class Segments(Labelled):
    """One image, cut into objects (things) and kinds of background (stuff)."""

    #: int32 [height, width] of the original image: each pixel's segment, or -1 for none.
    mask: Array
    #: The class of each segment, and whether that is a thing.
    labels: Array
    is_thing: Array
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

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
