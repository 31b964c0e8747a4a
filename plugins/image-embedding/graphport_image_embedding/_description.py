"""An image encoder as data, and its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphport.plugin import TensorSpec
from graphport_vision import MapsModel

if TYPE_CHECKING:
    from numpy.typing import NDArray

EMBEDDING = "embedding"
_SHOWN = 4


class Embedder(MapsModel):
    """The description of a model whose task is "image-embedding". Its output is "embedding"."""

    module_outputs = (TensorSpec(name=EMBEDDING, dtype="float32", shape=("B", "width")),)


@dataclass(frozen=True, eq=False)
class Embedding:
    """The vector of one image."""

    #: float32 [width], as the model gives it. Its length need not be 1.
    embedding: NDArray[Any]

    def similarity(self, other: Embedding) -> float:
        """The cosine of the angle between the two, from -1 to 1.

        Args:
            other: Of another image, from the same model.
        """
        first, second = self.embedding.astype(float), other.embedding.astype(float)
        return float(first @ second / max(((first @ first) * (second @ second)) ** 0.5, 1e-30))

    def to_json(self) -> dict[str, Any]:
        return {"embedding": self.embedding.tolist()}

    def lines(self) -> list[str]:
        start = ", ".join(f"{value:.4f}" for value in self.embedding[:_SHOWN])
        return [f"{len(self.embedding)} values: {start}, ... (--json gives all)"]
