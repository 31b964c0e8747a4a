"""Applying the options that all tasks on images share, which settle the input."""

from __future__ import annotations

from typing import Any

from graphport.plugin import Capabilities, Extent, Plan, Request, RequestError, TensorSpec, note
from graphport_onnx.inputs import Side, Size, SizeOptions, batch_axis
from graphport_vision._image_model import ImageModel
from graphport_vision._names import INPUT
from graphport_vision._options import FormOptions
from graphport_vision._sizes import check_size


def _size(model: ImageModel) -> Size:
    free = model.preprocess.varying and not model.size_rule.one_size
    return model.size or Size.parse("dynamic" if free else model.preprocess.size)


def sides_of(model: ImageModel) -> tuple[Side, Side]:
    own, size, rule = model.preprocess.size, _size(model), model.size_rule
    steps = rule.smallest, rule.multiple
    return Side(size.height, own[0], *steps), Side(size.width, own[1], *steps)


def _form(request: Request) -> dict[str, Any]:
    form = request.read(FormOptions).model_dump(exclude_unset=True)
    if "pixel_format" in form and not form.setdefault("embed_preprocess", True):
        raise RequestError(
            "--pixel-format is for a graph that normalises its pixels.",
            "Leave it out, or leave out --no-embed-preprocess.",
        )
    return form


def _within(capabilities: Capabilities, model: ImageModel, request: Request) -> ImageModel:
    """The model with defaults that the backend can take."""
    if not (capabilities.dynamic_shapes or request.read(SizeOptions).size or _size(model).fixed):
        size = Size.parse(model.preprocess.size)
        note(f"The backend takes fixed shapes, so the size is {size}. --size sets another.")
        model = model.model_copy(update={"size": size})
    if capabilities.postprocessing:
        return model
    asked = request.read(FormOptions)
    embeds = _form(request).get("embed_preprocess")
    if embeds or ("outputs" in asked.model_fields_set and asked.outputs != "raw"):
        option = "--embed-preprocess" if embeds else f"--outputs {asked.outputs}"
        raise RequestError(
            f"The backend takes the network alone, so {option} cannot be had.",
            "Leave it out. The manifest describes the work before and after the network.",
        )
    return model.model_copy(update={"outputs": "raw", "embed_preprocess": False})


def plan_images(
    model: ImageModel,
    request: Request,
    batch: Extent | None,
    capabilities: Capabilities | None = None,
    **settings: Any,
) -> Plan:
    """Apply the options that all image tasks have. ``settings`` are the task's own."""
    model = _within(capabilities or Capabilities(), model, request)
    size = request.read(SizeOptions).size or _size(model)
    check_size(size, model.preprocess.size, model.size_rule)
    inherited = model.model_dump(include=set(FormOptions.model_fields), exclude_defaults=True)
    model = model.model_copy(update={"size": size, **_form(request)})
    height, width = sides_of(model)
    changes: dict[str, Any] = {"size": (height.usual, width.usual)}
    if size.fixed:
        changes["varying"] = None
    if model.embed_preprocess and any(value % 1 for value in model.preprocess.pad_value):
        changes["pad_value"] = tuple(float(round(value)) for value in model.preprocess.pad_value)
        note(
            "The source pads with a colour that bytes cannot hold. It is rounded, "
            "on both sides of verification."
        )
    preprocess = model.preprocess.model_copy(update=changes)

    batch = batch or Extent(1, 1)
    axes = {} if batch.fixed else {"batch": batch_axis(batch)}
    axes |= {
        name: side.axis
        for name, side in (("height", height), ("width", width))
        if not side.extent.fixed
    }
    if preprocess.channels == 1 and model.embed_preprocess:
        raise RequestError(
            "--embed-preprocess takes colour pixels, and this model takes grey.", "Leave it out."
        )
    lengths = {"batch": batch.low, "channels": preprocess.channels}
    lengths |= {"height": height.usual, "width": width.usual}
    spec = TensorSpec(
        name=INPUT,
        dtype="float32",
        shape=tuple(name if name in axes else length for name, length in lengths.items()),
        meaning="images, prepared as description.preprocess says",
    )
    return Plan(
        description=model.model_copy(update={"preprocess": preprocess}).as_json(),
        inputs=(spec,),
        axes=axes,
        batch=batch,
        settings={"size": str(size), **inherited, **settings},
    )
