"""Planning the input of an image task: its sizes, its batch and its pixel format."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeVar

from graphport.plugin import (
    Axis,
    Capabilities,
    Extent,
    Plan,
    Request,
    RequestError,
    TensorSpec,
    note,
)
from graphport_onnx.inputs import Side, Size, SizeOptions, batch_axis
from graphport_vision._description import ImageModel, MapsModel, SizeRule
from graphport_vision._names import IMAGE_SIZES, INPUT
from graphport_vision._options import FormOptions

Described = TypeVar("Described", bound=ImageModel)

_NARROWEST = 0.25
#: In pixels: an input of more than the first is traced and mostly verified at smaller sizes.
_LARGE_INPUT, _SMALL_INPUT, _TRACED_INPUT = 2**19, 2**17, 2**16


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
    prefers = capabilities.defaults.get("fixed_size") and not model.pad_to_stride
    fixes = prefers or not capabilities.dynamic_shapes
    if fixes and not (request.read(SizeOptions).size or _size(model).fixed):
        size, verb = Size.parse(model.preprocess.size), "prefers" if prefers else "takes"
        note(f"The backend {verb} fixed shapes, so the size is {size}. --size sets another.")
        model = model.model_copy(update={"size": size})
    lacking = ", ".join(sorted(model.final_operators & capabilities.unsupported_operators))
    if lacking and model.outputs == "final" and "outputs" not in request.given:
        note(f"The backend has no {lacking}, so its outputs are raw; `run` does the rest.")
        model = model.model_copy(update={"outputs": "raw"})
    takes_bytes = model.preprocess.channels == 3 and not model.preprocess.floats
    if capabilities.defaults.get("embed_preprocess") and takes_bytes:
        model = model.model_copy(update={"embed_preprocess": True, "pixel_format": "bytes"})
    if capabilities.postprocessing:
        return model
    asked = request.read(FormOptions)
    embeds = _form(request).get("embed_preprocess")
    if embeds or ("outputs" in asked.model_fields_set and asked.outputs != "raw"):
        option = "--embed-preprocess" if embeds else f"--outputs {asked.outputs}"
        raise RequestError(
            f"The backend takes the network alone, so {option} is not available.",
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
    """Apply the options that all image tasks have: the input's size, batch and pixel format.

    Args:
        model: The description, with the task's own options applied.
        request: The options of the conversion.
        batch: The batch sizes that the graph must take. None stands for 1.
        capabilities: What the backend can take.
        **settings: The task's own option values, for the manifest.
    """
    if isinstance(model, MapsModel) and (asked := request.given.get("outputs", "raw")) != "raw":
        raise RequestError(
            f"--outputs {asked} is not available: this task's results are made on the host, "
            "from the network's outputs.",
            "Leave it out.",
        )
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
            "The source pads with a colour that bytes cannot hold. It is rounded, and "
            "verification uses the rounded colour for the original model too."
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
    if preprocess.floats and model.embed_preprocess and model.pixel_format == "bytes":
        raise RequestError(
            "--embed-preprocess takes bytes, and this model's resized pixels are not rounded.",
            "Leave it out, or give --pixel-format planar-rgb.",
        )
    lengths = {"batch": batch.low, "channels": preprocess.channels}
    lengths |= {"height": height.usual, "width": width.usual}
    spec = TensorSpec(
        name=INPUT,
        dtype="float32",
        shape=tuple(name if name in axes else length for name, length in lengths.items()),
        meaning="images, prepared as description.preprocess says",
    )
    sizes = TensorSpec(
        name=IMAGE_SIZES,
        dtype="int32",
        shape=(spec.shape[0], 2),
        meaning="height and width of each resized image, which lies at the top left of the input",
    )
    return Plan(
        description=model.model_copy(update={"preprocess": preprocess}).as_json(),
        inputs=(spec, sizes) if takes_image_sizes(model) else (spec,),
        axes=axes,
        short_axes=_short_axes(model),
        batch=batch,
        settings={"size": str(size), **inherited, **settings},
    )


def check_size(size: Size, own: tuple[int, int], rule: SizeRule) -> None:
    if rule.fixed:
        if size != Size.parse(own):
            raise RequestError(
                f"This model takes {Size.parse(own)} and no other size.", "Leave --size out."
            )
        return
    if rule.height and size.height != Extent(rule.height, rule.height):
        raise RequestError(
            f"This model takes a height of {rule.height} and no other.",
            f"Give a size such as {Size.parse(own)}, or {rule.height}x32..{rule.height}x1024.",
        )
    if rule.one_size and not size.fixed:
        raise RequestError(
            "This model takes one size for each graph, since its code branches on the size.",
            f"Give a single size, such as --size {Size.parse(own)}.",
        )
    for extent in (size.height, size.width):
        for side in () if extent.high is None else (extent.low, extent.high):
            nearest = max(rule.smallest, round(side / rule.multiple) * rule.multiple)
            if side != nearest:
                steps = f", in multiples of {rule.multiple}" if rule.multiple > 1 else ""
                raise RequestError(
                    f"This model takes sides from {rule.smallest} up{steps}, and not {side}.",
                    f"The nearest that works is {nearest}.",
                )


def other_sizes(model: ImageModel) -> list[tuple[int, int]]:
    """The sizes to verify at, beside the usual one and the small one."""
    height, width = sides_of(model)
    short = small_size(model) and _scaled(model, _TRACED_INPUT / 2)
    if height.extent.high is not None:
        sizes = [(height.ends[0], width.ends[1]), (height.ends[1], width.ends[0])]
        sizes.append((height.between, width.between))
    else:  # strips show a long side at a fraction of the cost
        short = short or (height.ends[0], width.ends[0])
        sizes = [(short[0], width.ends[1]), (height.ends[1], short[1])]
    return [size for size in dict.fromkeys(sizes) if size != (height.usual, width.usual)]


def small_size(model: ImageModel) -> tuple[int, int] | None:
    """The size for most cases, if the usual one is large and the graph takes a smaller one."""
    size, pixels = _scaled(model, _SMALL_INPUT), usual_pixels(model)
    return size if pixels > _LARGE_INPUT and 2 * math.prod(size) < pixels else None


def usual_pixels(model: ImageModel) -> int:
    return math.prod(side.usual for side in sides_of(model))


def _scaled(model: ImageModel, pixels: float) -> tuple[int, int]:
    height, width = sides_of(model)
    scale = math.sqrt(pixels / usual_pixels(model))
    return height.near(height.usual * scale), width.near(width.usual * scale)


def _short_axes(model: ImageModel) -> dict[str, Axis]:
    """A large input's graph is traced at a small size, and so verified at no size that it knows."""
    if not small_size(model):
        return {}
    sides = zip(("height", "width"), sides_of(model), _scaled(model, _TRACED_INPUT), strict=True)
    return {
        name: Axis(extent=side.extent, traced=length, others=(side.near(2 * length),))
        for name, side, length in sides
        if not side.extent.fixed and side.near(2 * length) != length
    }


def takes_image_sizes(model: ImageModel) -> bool:
    """Whether the network has a second input, which says where the padding starts."""
    return bool(getattr(model, IMAGE_SIZES, False))


def with_padding(
    model: Described, request: Request, capabilities: Capabilities, *, to_stride: bool
) -> tuple[Described, Request]:
    """The model with its sizes settled, and the request without the size that went into them."""
    asked, rule = request.read(SizeOptions).size, model.size_rule
    full = asked or Size.parse(model.preprocess.size)
    if not to_stride:
        return model.model_copy(update={"pad_to_stride": False, "size": full}), request
    if obstacle := _obstacle(model, full, capabilities):
        way = "Give --no-pad-to-stride." if model.pad_to_stride else "Leave it out."
        raise RequestError(f"--pad-to-stride is not available: {obstacle}.", way)
    check_size(full, model.preprocess.size, rule)
    sides = full.height.low, full.width.low
    shortest = (_rounded(max(side * _NARROWEST, rule.smallest), model) for side in sides)
    changes = {
        "pad_to_stride": True,
        "size": Size(*(Extent(min(a, b), b) for a, b in zip(shortest, sides, strict=True))),
        "preprocess": model.preprocess.model_copy(update={"size": sides, "varying": None}),
    }
    given = {name: value for name, value in request.given.items() if name != "size"}
    return model.model_copy(update=changes), replace(request, given=given)


def padded_size(model: ImageModel, image: tuple[int, ...]) -> tuple[int, int]:
    assert model.size
    full = model.preprocess.size
    scale = min(full[0] / image[0], full[1] / image[1])
    height, width = (_rounded(round(side * scale, 6), model) for side in image[:2])
    return model.size.height.clamp(height), model.size.width.clamp(width)


def _rounded(length: float, model: ImageModel) -> int:
    return math.ceil(length / model.padding_step) * model.padding_step


def _obstacle(model: ImageModel, full: Size, capabilities: Capabilities) -> str | None:
    preprocess, rule = model.preprocess, model.size_rule
    if not capabilities.dynamic_shapes:
        return "the backend takes fixed shapes only"
    if rule.fixed or rule.one_size:
        return "this model takes one size"
    if not preprocess.resize.startswith("fit") or preprocess.crop_fraction != 1:
        return "this model's images are not padded"
    if preprocess.varying and full == Size.parse(preprocess.size):
        return "this model's input follows the image already"
    return None if full.fixed else "it needs one --size to scale the images for"
