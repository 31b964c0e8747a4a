"""Reading and verifying an embedding, and what reduced precision costs it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from graphport.plugin import RequestError, Tensors
from graphport_image_embedding._description import EMBEDDING, Embedder, Embedding
from graphport_vision.tasks import ImageMeter, MapsAdapter, leeway_of, relative_change

#: The length of the difference, as a share of the vector's.
_TOLERANCE = 1e-3
_STRIP_SHARE = 0.1


class EmbeddingAdapter(MapsAdapter[Embedder]):
    described = Embedder
    maps = (EMBEDDING,)

    def interpret(self, outputs: Tensors, sample: Tensors) -> Embedding:
        return Embedding(outputs[EMBEDDING][0].copy())

    def record(self, result: Embedding, maps: Tensors, sample: Tensors) -> Tensors:
        return {EMBEDDING: result.embedding}

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        wanted, given = expected[EMBEDDING], actual[EMBEDDING]
        if wanted.shape != given.shape:
            return 0, f"the embedding has {given.size} values, not {wanted.size}"
        gap, length = np.linalg.norm(given - wanted), np.linalg.norm(wanted)
        if not gap <= _TOLERANCE * leeway_of(sample) * length:
            return 0, f"the embedding of length {length:.3g} is off by {gap:.3g}"
        return int(np.count_nonzero(wanted)), None

    def recorded_result(self, record: Tensors) -> Embedding:
        return Embedding(record[EMBEDDING])

    def draw(self, picture: Image.Image, result: Embedding) -> None:
        """The values as a strip along the top: red above 0, and blue below."""
        values = np.nan_to_num(result.embedding / max(2 * float(result.embedding.std()), 1e-12))
        colours = 255 - 255 * np.stack([-values, np.abs(values), values], 1).clip(0, 1)
        size = picture.width, max(round(picture.height * _STRIP_SHARE), 1)
        strip = Image.fromarray(colours.astype(np.uint8)[None])
        picture.paste(strip.resize(size, Image.Resampling.NEAREST))

    def annotated(self, folder: Path, annotations: Path) -> Any:
        raise _no_labels()


def _no_labels() -> RequestError:
    return RequestError(
        "Embeddings are compared with the FP32 model's, and have no labels.",
        "Leave --annotations out.",
    )


class EmbeddingMeter(ImageMeter[EmbeddingAdapter]):
    """The cosine similarity to the FP32 model's embedding, in points."""

    metric = "cosine"
    estimates = False

    def read_labels(self, folder: Path, annotations: Path) -> Any:
        raise _no_labels()

    def guess(self, outputs: Tensors, feeds: Tensors, sample: Tensors | None) -> Any:
        return self.read(outputs, feeds, sample)

    def tally(self, truth: Embedding, result: Embedding) -> float:
        return float(np.nan_to_num(truth.similarity(result)))

    def sensor(self, outputs: Tensors, feeds: Tensors) -> Callable[[Tensors], float]:
        return relative_change(outputs, (EMBEDDING,))

    def distance(self, expected: Tensors, actual: Tensors) -> float:
        return min(1 - self.tally(Embedding(expected[EMBEDDING]), Embedding(actual[EMBEDDING])), 1)
