"""Declares the tasks, and the postprocessors that finish their graphs."""

from collections.abc import Callable, Iterator

from graphport.plugin import (
    CalibrationFormat,
    Conversion,
    Library,
    Postprocessor,
    Task,
    deferred,
    hookimpl,
)
from graphport_vision import _levers
from graphport_vision import _options as options
from graphport_vision._detection.options import DETECTION_OPTIONS
from graphport_vision._prompts.options import PromptLimitOptions, PromptOptions
from graphport_vision._samples.formats import FORMATS
from graphport_vision._samples.options import PhotoOptions

GRAPHPORT_API = 1

_IMAGE_OPTIONS = (
    options.SizeOptions,
    options.FormOptions,
    PhotoOptions,
    options.RunSizeOptions,
    options.DrawOptions,
    options.LabelledOptions,
)


@hookimpl
def graphport_tasks() -> Iterator[Task]:
    yield Task(
        name="detection",
        summary="boxes with scores and labels, and keypoints or masks where the model has them",
        options=(
            *_IMAGE_OPTIONS,
            options.ShowOptions,
            *DETECTION_OPTIONS,
            PromptOptions,
            PromptLimitOptions,
        ),
        plan=deferred("graphport_vision._prompts.plan:plan"),
        adapter=deferred("graphport_vision._prompts.task:adapter"),
        meter=deferred("graphport_vision._budget.detection:meter"),
        levers=_levers.for_detectors,
    )
    yield Task(
        name="classification",
        summary="a score for each class",
        options=(*_IMAGE_OPTIONS, options.ShowOptions),
        plan=deferred("graphport_vision._classification.task:plan"),
        adapter=deferred("graphport_vision._classification.task:ClassificationAdapter"),
        meter=deferred("graphport_vision._budget.classification:meter"),
        levers=_levers.for_images,
    )
    yield Task(
        name="segmentation",
        summary="a class for each pixel",
        options=_IMAGE_OPTIONS,
        plan=deferred("graphport_vision._segmentation.task:plan"),
        adapter=deferred("graphport_vision._segmentation.task:SegmentationAdapter"),
        meter=deferred("graphport_vision._budget.segmentation:meter"),
        levers=_levers.for_images,
    )
    yield Task(
        name="tensors",
        summary="arrays in, arrays out",
        options=(options.SizeOptions, PhotoOptions),
        plan=deferred("graphport_vision._tensors.plan:plan"),
        adapter=deferred("graphport_vision._tensors.task:TensorAdapter"),
        meter=deferred("graphport_vision._budget.tensors:meter"),
    )


def _when(task: str, *outputs: str) -> Callable[[Conversion], bool]:
    return lambda c: c.model.task == task and c.plan.description["outputs"] in outputs


@hookimpl
def graphport_postprocessors() -> Iterator[Postprocessor]:
    yield Postprocessor(
        name="preprocess",
        summary="takes uint8 pixels, and normalises them inside the graph",
        applies=lambda conversion: bool(conversion.plan.description.get("embed_preprocess")),
        run=deferred("graphport_vision._embed:embed_preprocess"),
        order=10,
    )
    yield Postprocessor(
        name="decode",
        summary="turns a detector's maps into boxes and scores",
        applies=_when("detection", "decoded", "final"),
        run=deferred("graphport_vision._detection.graph:attach_decoding"),
        order=20,
    )
    yield Postprocessor(
        name="nms",
        summary="batched non-maximum suppression in standard operators",
        applies=_when("detection", "final"),
        run=deferred("graphport_vision._detection.nms_graph:attach_nms"),
        order=30,
    )
    yield Postprocessor(
        name="instance-masks",
        summary="makes a mask for each detection",
        applies=lambda conversion: (
            _when("detection", "final")(conversion)
            and bool(conversion.plan.description["decoding"].get("masks"))
        ),
        run=deferred("graphport_vision._detection.graph:attach_masks"),
        order=40,
    )
    yield Postprocessor(
        name="class-scores",
        summary="turns a classifier's logits into scores",
        applies=_when("classification", "decoded", "final"),
        run=deferred("graphport_vision._classification.graph:attach_scores"),
        order=20,
    )
    yield Postprocessor(
        name="pixel-scores",
        summary="resizes a segmenter's logits to the input's size",
        applies=_when("segmentation", "decoded", "final"),
        run=deferred("graphport_vision._segmentation.graph:attach_scores"),
        order=20,
    )
    yield Postprocessor(
        name="mask",
        summary="picks the class of each pixel",
        applies=_when("segmentation", "final"),
        run=deferred("graphport_vision._segmentation.graph:attach_mask"),
        order=30,
    )


@hookimpl
def graphport_calibration_formats() -> Iterator[CalibrationFormat]:
    yield from FORMATS


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    builds = ("python-headless", "python", "contrib-python-headless", "contrib-python")
    yield Library(
        name="cv2",
        summary="it reads and resizes images",
        distributions=tuple(f"opencv-{build}" for build in builds),
    )
    yield Library(name="PIL", summary="it resizes and draws on images", distributions=("pillow",))
