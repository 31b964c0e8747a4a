"""Declares the tasks, and the postprocessors that finish their graphs."""

from collections.abc import Iterator

from graphport.plugin import (
    CalibrationFormat,
    Library,
    Pass,
    Postprocessor,
    Task,
    deferred,
    find_record,
    hookimpl,
)
from graphport_onnx.inputs import InputOptions, SizeOptions
from graphport_vision import (
    _classification,
    _detection,
    _panoptic,
    _pose,
    _rotated,
    _segmentation,
    _super_resolution,
    _text,
)
from graphport_vision._calibration import FORMATS

GRAPHPORT_API = 1

_PACKAGES = (
    _detection,
    _classification,
    _segmentation,
    _panoptic,
    _pose,
    _rotated,
    _text,
    _super_resolution,
)


@hookimpl
def graphport_tasks() -> Iterator[Task]:
    for package in _PACKAGES:
        yield from package.TASKS
    yield Task(
        name="image-tensors",
        summary="extends the task for plain tensors: it verifies on photos, and matches detections",
        options=(SizeOptions, InputOptions),
        plan=lambda *arguments: find_record(Task, "tensors").plan(*arguments),
        adapter=deferred("graphport_vision._image_tensors:adapter"),
    )


@hookimpl
def graphport_postprocessors() -> Iterator[Postprocessor]:
    yield Postprocessor(
        name="preprocess",
        summary="takes uint8 pixels, and normalises them inside the graph",
        applies=lambda conversion: bool(conversion.plan.description.get("embed_preprocess")),
        run=deferred("graphport_vision._embed:embed_preprocess"),
        order=10,
    )
    for package in _PACKAGES:
        yield from getattr(package, "POSTPROCESSORS", ())


@hookimpl
def graphport_passes() -> Iterator[Pass]:
    yield from _segmentation.PASSES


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
    yield Library(
        name="av",
        summary="it reads and writes videos",
        distributions=("av",),
        load=deferred("graphport_vision._video:import_av"),
        extra="vision",
    )
