"""A depth estimator as data, and its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from graphport.plugin import Options, TensorSpec, option
from graphport_vision import MapsModel

if TYPE_CHECKING:
    from numpy.typing import NDArray

DEPTH = "depth"


class DepthOptions(Options):
    topic, commands = "inputs", ("convert", "eval")

    depth_scale: float = option(
        1000,
        "The value of one metre in the 16-bit PNGs of a depth model's labels.",
        metavar="X",
        gt=0,
    )


class DepthEstimator(MapsModel):
    """The description of a model whose task is "depth-estimation".

    Its one output is "depth" [B, h, w], which spans the whole input at any resolution.
    """

    module_outputs = (TensorSpec(name=DEPTH, dtype="float32", shape=("B", "h", "w")),)

    #: metric: metres. relative: the inverse of the depth, with an unknown scale and shift.
    kind: Literal["metric", "relative"] = "relative"


@dataclass(frozen=True, eq=False)
class Depth:
    """The depth of each pixel of one image."""

    #: float32 [height, width] of the original image.
    depth: NDArray[Any]
    #: As in ``DepthEstimator``. With "relative", a nearer pixel has a higher value.
    kind: str = "relative"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "depth": self.depth.tolist()}

    def lines(self) -> list[str]:
        span = f"from {self.depth.min():.3g} to {self.depth.max():.3g}"
        return [f"{span} metres" if self.kind == "metric" else f"relative inverse depth {span}"]
