"""A classifier as data, what its source shows for verification, and its result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from graphport.plugin import TensorSpec
from graphport_vision._description import Array, ImageModel, Labelled
from graphport_vision._names import LOGITS


class Classifier(ImageModel):
    """The description of a model whose task is "classification". Its one output is "logits".

    Its reference is called with a BGR image and a ``Canvas``, and gives a ``ClassifierTrace``.
    """

    module_outputs = (
        TensorSpec(name=LOGITS, dtype="float32", shape=("B", "classes"), meaning="logits"),
    )

    #: With "none", the network's output holds scores already.
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"

    @classmethod
    def for_module(cls, classes: int) -> tuple[dict[str, Any], int]:
        """One logit is a binary classifier's, and its softmax would always be 1.

        Args:
            classes: The number of logits.
        """
        return {"activation": "sigmoid"} if classes == 1 else {}, classes


@dataclass(frozen=True)
class ClassifierTrace:
    """One image's way through the source. Arrays have a batch axis of length 1."""

    input: Array
    logits: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class Classes(Labelled):
    """The classes of one image with their scores, best first."""

    labels: Array
    scores: Array
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()

    def above(self, score: float) -> Classes:
        """The classes from that score up.

        Args:
            score: The lowest that is kept.
        """
        keep = self.scores >= score
        return replace(self, labels=self.labels[keep], scores=self.scores[keep])

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.labels.tolist(), self.names, self.scores.tolist(), strict=True)
        return {
            "classes": [
                {"label": label, "name": name, "score": score} for label, name, score in rows
            ]
        }

    def lines(self) -> list[str]:
        rows = zip(self.scores, self.names, strict=True)
        return [f"{score:.3f}  {name}" for score, name in rows] or [
            "no class scores high enough; see --min-score"
        ]
