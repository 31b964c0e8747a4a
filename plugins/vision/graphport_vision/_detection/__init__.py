"""Declares detection: its flags, and the steps that finish its graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from graphport.plugin import (
    Conversion,
    Lever,
    Options,
    Postprocessor,
    RequestError,
    deferred,
    option,
)
from graphport_vision._detection.description import Detector
from graphport_vision._options import ShowOptions
from graphport_vision._records import image_levers, image_task


class SelectionOptions(Options):
    """Owns the flags for the score threshold, the IoU threshold and the number of detections."""

    topic = "detection"

    score_threshold: float | None = option(
        None, "Lowest score of a detection. Default: the model's.", metavar="X", ge=0, le=1
    )
    iou_threshold: float | None = option(
        None, "Overlap above which NMS drops a box. Default: the model's.", metavar="X", ge=0, le=1
    )
    max_detections: int | None = option(
        None, "Most detections in an image. Default: the model's.", metavar="N", ge=1, le=100_000
    )

    def require_nms_free(self, most: int | None = None) -> None:
        """Refuse what a source without NMS cannot be verified with.

        Args:
            most: The most detections that the source gives, if it has such a limit.
        """
        if self.iou_threshold not in (None, 1):
            raise RequestError(
                "--iou-threshold does not apply: this model has no NMS.", "Leave it out."
            )
        if most and (self.max_detections or 0) > most:
            raise RequestError(
                f"This model gives {most} detections at most.", "Give a lower --max-detections."
            )


class NmsOptions(Options):
    topic = "detection"

    nms: Literal["standard", "plain"] | None = option(
        None,
        "NMS in the graph: the NonMaxSuppression operator, or plain operators of static shapes. "
        "Default: standard, where the backend has it.",
    )
    max_candidates: int | None = option(
        None,
        "Most candidates of an image that enter NMS. Default: as many as the chosen --nms allows.",
        metavar="N",
        ge=1,
        le=1_000_000,
    )
    max_per_class: int | None = option(
        None, "Most detections of one class in an image. Default: no limit.", metavar="N", ge=1
    )


class ShortcutOptions(Options):
    topic = "detection"

    # Optional, so that they have a --no- form for a source bundle that has them on.
    pad_to_stride: bool | None = option(
        False, "Pad an image only up to the network's stride, not to the whole --size."
    )
    select_first: bool | None = option(
        False, "Compute and decode boxes only where a score passes the threshold."
    )


class MaskOptions(Options):
    topic = "detection"

    full_size_masks: bool | None = option(
        False, "Resize instance masks to the input's size inside the graph."
    )


DETECTION_OPTIONS: tuple[type[Options], ...] = (
    SelectionOptions,
    NmsOptions,
    ShortcutOptions,
    MaskOptions,
)


def _texts(value: object) -> str | Path | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return Path(value)
    if isinstance(value, list | tuple) and all(isinstance(text, str) for text in value):
        return tuple(value)
    raise ValueError("give a file, a comma-separated list or a list of strings")


def _as_json(value: str | Path | tuple[str, ...]) -> str | list[str]:
    return list(value) if isinstance(value, tuple) else str(value)


#: The type of an option that names prompts. ``read_texts`` takes its value.
TextsOption = Annotated[Any, PlainValidator(_texts), PlainSerializer(_as_json)]


class TextOptions(Options):
    """Owns the flags that give an open-vocabulary model its prompts when it is converted."""

    topic = "detection"

    texts: TextsOption | None = option(
        None,
        "What to look for: a,b,c, or a text or JSON file. Default: its own classes, or COCO's.",
        metavar="TEXTS",
    )
    text_embeddings: Path | None = option(
        None, "Features computed elsewhere: .npy, a row for each text.", metavar="FILE"
    )


class RuntimeTextOptions(Options):
    """Owns the flag for a bundle whose prompts can change."""

    topic = "detection"

    runtime_texts: bool = option(
        False, "Take the texts at run time, and put the text encoder into the bundle."
    )


class PromptOptions(Options):
    commands = ("load", "run", "eval")

    texts: TextsOption | None = option(
        None,
        "What to look for, if the bundle was made with --runtime-texts: a,b,c or a file.",
        metavar="TEXTS",
    )
    text_embeddings: Path | None = option(
        None, "Their features, computed elsewhere: .npy, a row for each text.", metavar="FILE"
    )


class PromptLimitOptions(Options):
    topic = "detection"

    max_texts: int | None = option(
        None,
        "Most texts at run time, for backends that need a bound. Default: any number.",
        metavar="N",
        ge=1,
    )


def _levers(description: Mapping[str, Any]) -> Sequence[Sequence[Lever]]:
    smaller = Lever({"pad_to_stride": True}, exact=False, exports=True)
    selecting = [
        Lever({"select_first": True}),
        Lever({"nms": "plain"}, exact=False),  # it limits the candidates
        Lever({"outputs": "decoded"}),
    ]
    padding = [] if description["pad_to_stride"] else [[smaller]]
    return [*padding, selecting, *image_levers(description)]


def _detects(*outputs: str) -> Callable[[Conversion], bool]:
    """For any task whose description is a ``Detector``, or builds on one."""
    keys = Detector.model_fields.keys()
    return lambda c: keys <= c.plan.description.keys() and c.plan.description["outputs"] in outputs


TASKS = (
    image_task(
        "detection",
        "boxes with scores and labels, and keypoints or masks where the model has them",
        description="graphport_vision._detection.description:Detector",
        options=(
            ShowOptions,
            *DETECTION_OPTIONS,
            PromptOptions,
            PromptLimitOptions,
        ),
        plan="graphport_vision._detection.prompts:plan",
        adapter="graphport_vision._detection.prompts:adapter",
        meter="graphport_vision._detection.metrics:DetectionMeter",
        levers=_levers,
    ),
)
POSTPROCESSORS = (
    Postprocessor(
        name="decode",
        summary="turns a detector's maps into boxes and scores",
        applies=_detects("decoded", "final"),
        run=deferred("graphport_vision._detection.graph:attach_decoding"),
        order=20,
    ),
    Postprocessor(
        name="nms",
        summary="batched non-maximum suppression in standard operators",
        applies=_detects("final"),
        run=deferred("graphport_vision._detection.nms_graph:attach_nms"),
        order=30,
    ),
    Postprocessor(
        name="instance-masks",
        summary="makes a mask for each detection",
        applies=lambda conversion: (
            _detects("final")(conversion)
            and bool(conversion.plan.description["decoding"].get("masks"))
        ),
        run=deferred("graphport_vision._detection.graph:attach_masks"),
        order=40,
    ),
)
