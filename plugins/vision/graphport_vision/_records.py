"""What the tasks' records share. Each task declares its own in its ``__init__.py``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from graphport.plugin import (
    Capabilities,
    Conversion,
    Extent,
    Lever,
    Model,
    Options,
    Plan,
    Request,
    Task,
    deferred,
)
from graphport_onnx.inputs import InputOptions, SizeOptions
from graphport_vision._options import DrawOptions, FormOptions, LabelledOptions, RunSizeOptions
from graphport_vision._plan import plan_images


def when(task: str, *outputs: str) -> Callable[[Conversion], bool]:
    """For a postprocessor that belongs to these forms of a task's outputs."""
    return lambda c: c.model.task == task and c.plan.description["outputs"] in outputs


def image_levers(description: Mapping[str, Any]) -> Sequence[Sequence[Lever]]:
    """The options that ``tune`` tries on any model for images."""
    rule = description["preprocess"]
    fixed = description["embed_preprocess"] or rule["color_order"] == "grey" or rule.get("floats")
    return [] if fixed else [[Lever({"embed_preprocess": True})]]


def image_task(
    name: str,
    summary: str,
    *,
    description: str,
    adapter: str,
    plan: str | None = None,
    meter: str | None = None,
    options: Sequence[type[Options]] = (),
    levers: Callable[[Mapping[str, Any]], Sequence[Sequence[Lever]]] = image_levers,
) -> Task:
    """The record of a task on images, with the flags that all such tasks share.

    Code is named as ``"module:name"``, and is imported when the task is used.

    Args:
        name: What loaders give as ``Model.task``.
        summary: One line, for listings.
        description: The task's subclass of ``ImageModel``.
        adapter: Its subclass of ``ImageAdapter``, or a function that makes one.
        plan: A function for ``Task.plan``. The default is ``plan_images`` on the description.
        meter: Its ``Meter``. Without one, reduced precision and ``tune`` are refused.
        options: Its own option classes.
        levers: For a description, the groups of options that ``tune`` tries.
    """

    def usual_plan(
        model: Model, request: Request, batch: Extent | None, capabilities: Capabilities
    ) -> Plan:
        described = resolve_name(description).model_validate(model.description)
        return plan_images(described, request, batch, capabilities)

    shared = (SizeOptions, FormOptions, InputOptions, RunSizeOptions, DrawOptions, LabelledOptions)
    return Task(
        name=name,
        summary=summary,
        described_by=(description,),
        options=(*shared, *options),
        plan=deferred(plan) if plan else usual_plan,
        adapter=deferred(adapter),
        meter=deferred(meter) if meter else None,
        levers=levers,
    )
