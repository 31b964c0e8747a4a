"""From a name to a model."""

from __future__ import annotations

from graphport.plugin import Check, Model, Request, RequestError, Source, note
from graphport_torchvision import _dense, _one_stage, _two_stage
from graphport_torchvision._options import WeightsOptions
from graphport_torchvision._weights import build
from graphport_vision import TaskOptions


def load(source: Source, request: Request) -> Model:
    built = build(source.text.removeprefix("torchvision/"), request.read(WeightsOptions).weights)
    options = request.read(TaskOptions)
    if options.task not in (None, built.task):
        raise RequestError(f"The task of {built.name} is {built.task}.", "Leave --task out.")
    if built.task != "detection":
        parts = _dense.describe(built, options)
    elif options.preprocess or options.task_settings:
        raise RequestError(
            f"{built.name} has its pre-processing built in.",
            "Leave --preprocess and --task-settings out. --size sets another size.",
        )
    elif hasattr(built.network, "roi_heads"):
        parts = _two_stage.describe(built, request)
    else:
        parts = _one_stage.describe(built)
    if not (built.is_stock or "labels" in request.given):
        note(
            "The weights do not name their classes, so numbers are used. Give names with --labels."
        )
    return Model(
        name=built.name,
        task=built.task,
        framework="torch",
        files=(built.file,),
        checks=(Check(name="weights", status="passed", detail=built.loaded),),
        **{"labels": built.labels, **parts},
    )
