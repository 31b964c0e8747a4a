"""A classifier as data, and what its source must show for verification."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from graphport_vision._image_model import Array, ImageModel


class Classifier(ImageModel):
    """The description of a model whose task is "classification". Its one output is "logits".

    Its reference is called with a BGR image and a ``Canvas``, and gives a ``ClassifierTrace``.
    """

    activation: Literal["softmax", "sigmoid"] = "softmax"


@dataclass(frozen=True)
class ClassifierTrace:
    """One image's way through the source. Arrays have a batch axis of length 1."""

    input: Array
    logits: Array
    scores: Array
