"""What a pipeline's steps do to an image, as the fields of a ``Preprocess``.

Each kind of pipeline also says how its steps read for another input size, so that the reference
still goes through the codebase's own transforms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphport.plugin import RequestError, note
from graphport_openmmlab._pipeline.steps import Step, kind_of

Size = tuple[int, int]  # height, width
NO_LIMIT = 2**31 - 1
_LETTERBOX_GREY = (114.0, 114.0, 114.0)
_UNSIZED = (512, 512)  # traced at, where the pipeline says nothing of sizes


@dataclass
class Geometry:
    #: Fields of ``Preprocess``, with ``varying`` as a dict.
    fields: dict[str, Any]
    #: The steps that bring an image of the first size into an input of the second.
    resized_for: Callable[[Size, Size], list[Step]]
    #: The BGR colour with which the steps pad, if they do.
    pad_colour: tuple[float, ...] | None = None
    #: The steps cannot be made to give another size.
    fixed: bool = False
    #: At the pipeline's own size, its steps as they stand give what ``fields`` describes.
    literal: bool = True


def read_geometry(steps: Sequence[Step], *, stretch: bool) -> Geometry:
    kinds = tuple(map(kind_of, steps))
    if kinds not in _PIPELINES:
        known = {kind for sequence in _PIPELINES for kind in sequence}
        unknown = [kind for kind in kinds if kind not in known]
        what = f"step {unknown[0]}" if unknown else f"sequence {', '.join(kinds)}"
        raise RequestError(
            f"The test pipeline's {what} is not supported.",
            f"The supported sequences are: "
            f"{'; '.join(' then '.join(each) for each in _PIPELINES if each)}.",
        )
    geometry = _PIPELINES[kinds](*steps)
    if not stretch or geometry.fields["resize"] == "stretch":
        return geometry
    if kinds[:1] != ("Resize",) or "CenterCrop" in kinds:
        raise RequestError(
            "--stretch applies to pipelines that start with Resize and do not crop.",
            "Leave it out.",
        )
    stretched = _resize({**steps[0], "keep_ratio": False, "scale": geometry.fields["size"][::-1]})
    stretched.literal = False
    return stretched


def centred(geometry: Geometry, steps: Sequence[Step]) -> Geometry:
    """The pipeline's ``Resize`` alone. The padding around its image is left to the caller."""
    fields, resized_for = dict(geometry.fields), geometry.resized_for
    if tuple(map(kind_of, steps[:1])) != ("Resize",) or fields["resize"] != "fit-half-up":
        raise RequestError(
            "--letterbox applies to pipelines that start with a Resize that keeps the ratio.",
            "Leave it out.",
        )
    fields.pop("varying", None)
    return Geometry(
        fields | {"placement": "center"},
        lambda image, size: resized_for(image, size)[:1],
        geometry.pad_colour or _LETTERBOX_GREY,
        literal=False,
    )


def _settings(step: Step, supported: Sequence[str], **required: Any) -> None:
    """Refuse arguments that are not understood, and values other than the required ones."""
    for key, value in step.items():
        if key not in ("type", *supported) and (key not in required or value != required[key]):
            raise RequestError(
                f"The test pipeline's {kind_of(step)} has {key}={value!r}, which is not supported.",
                f"It may set {', '.join(supported)}.",
            )


def _method(step: Step, interpolation: str = "bilinear") -> dict[str, Any]:
    library = "pillow" if step.get("backend") == "pillow" else "opencv"
    return {"library": library, "interpolation": step.get("interpolation", interpolation)}


def _pair(value: Any) -> Size:
    """Height and width, from a config's side or (width, height)."""
    width, height = (value, value) if isinstance(value, int) else value
    return int(height), int(width)


def _colour(value: Any) -> tuple[float, ...]:
    value = value.get("img", 0) if isinstance(value, dict) else value
    return tuple(map(float, value if isinstance(value, tuple) else (value,) * 3))


def _limits(image: Size, size: Size) -> Size:
    """mmcv limits the longer and the shorter side. These limits make the image fit the size."""
    lies_alike = (image[0] - image[1]) * (size[0] - size[1]) >= 0
    return (max(size), min(size)) if lies_alike else (min(size), min(size))


def _unchanged() -> Geometry:
    fields = {"size": _UNSIZED, "varying": {"limits": None}, "resize": "fit-half-up"}
    return Geometry(
        fields,
        lambda image, size: [{"type": "Resize", "keep_ratio": True, "scale": _limits(image, size)}],
    )


def _resize(step: Step) -> Geometry:
    _settings(step, ("scale", "keep_ratio", "interpolation", "backend", "clip_object_border"))
    size = _pair(step["scale"])
    if not step.get("keep_ratio"):
        fields = {"size": size, "resize": "stretch", **_method(step)}
        return Geometry(fields, lambda image, size: [{**step, "scale": size[::-1]}])
    varying = {"limits": (max(size), min(size))}
    fields = {
        "size": (min(size), max(size)),
        "varying": varying,
        "resize": "fit-half-up",
        **_method(step),
    }
    return Geometry(fields, lambda image, size: [{**step, "scale": _limits(image, size)}])


def _resize_and_pad(resize: Step, pad: Step) -> Geometry:
    _settings(pad, ("size", "size_divisor", "pad_to_square", "pad_val"), padding_mode="constant")
    geometry = _resize(resize)
    size, resized_for = geometry.fields["size"], geometry.resized_for
    divisor = pad.get("size_divisor") or 1
    if pad.get("size") or pad.get("pad_to_square") or "varying" not in geometry.fields:
        padded = (
            _pair(pad["size"])
            if pad.get("size")
            else (max(size),) * 2
            if pad.get("pad_to_square")
            else size
        )
        turns = "varying" in geometry.fields and size[0] != size[1]
        if padded != size or turns or any(side % divisor for side in size):
            raise RequestError(
                f"The test pipeline resizes to {resize['scale']} and pads to another size, "
                "which is not supported.",
                "Give both steps one size, square if the ratio is kept, or pad with size_divisor.",
            )
        geometry.fields.pop("varying", None)
    else:
        geometry.fields["varying"]["multiple"] = divisor
    geometry.pad_colour = _colour(pad.get("pad_val", 0))
    colour = {"img": geometry.pad_colour}
    geometry.resized_for = lambda image, size: [
        *resized_for(image, size),
        {"type": pad["type"], "size": size[::-1], "pad_val": colour},
    ]
    return geometry


def _fix_shape(step: Step) -> Geometry:
    _settings(step, ("width", "height", "interpolation", "backend", "pad_val"), keep_ratio=False)
    fields = {"size": (step["height"], step["width"]), "resize": "stretch", **_method(step)}
    return Geometry(fields, lambda image, size: [{**step, "height": size[0], "width": size[1]}])


def _to_height(step: Step) -> Geometry:
    """The task works out each image's width."""
    _settings(step, ("height", "min_width", "max_width", "width_divisor"))
    height = step["height"]
    width = min(max(4 * height, step.get("min_width") or 0), step.get("max_width") or math.inf)
    fields = {"size": (height, width), "resize": "stretch"}
    return Geometry(
        fields, lambda image, size: [{"type": "Resize", "scale": size[::-1]}], literal=False
    )


def _to_height_and_pad(resize: Step, pad: Step) -> Geometry:
    _settings(pad, ("width",), pad_cfg={"type": "Pad"})
    _settings(
        {"max_width": None, **resize},
        ("height", "min_width", "width_divisor"),
        max_width=pad["width"],
    )
    fields = {"size": (resize["height"], pad["width"]), "resize": "stretch"}
    return Geometry(fields, lambda image, size: [resize, pad], (0.0, 0.0, 0.0), fixed=True)


def _to_short_side(step: Step) -> Geometry:
    """At test time mmocr turns this step's jitter off."""
    ranges = dict.fromkeys(("ratio_range", "aspect_ratio_range"), (1, 1))
    _settings(dict.fromkeys(ranges) | step, ("short_size",), scale_divisor=1, **ranges)
    geometry, side = _unchanged(), step.get("short_size", 736)
    varying = {"limits": (NO_LIMIT, side), "halves_to_even": True}
    geometry.fields |= {"size": (side, side), "varying": varying}
    return geometry


def _letterbox(step: Step) -> Geometry:
    off = dict.fromkeys(("use_mini_pad", "stretch_only"), False)
    _settings(
        step, ("scale", "pad_val", "interpolation", "half_pad_param", "allow_scale_up"), **off
    )
    fields = {
        "size": _pair(step["scale"]),
        "resize": "fit",
        "enlarges": bool(step.get("allow_scale_up", True)),
        "placement": "center-half" if step.get("half_pad_param") else "center",
        **_method(step),
    }
    return Geometry(
        fields, lambda image, size: [{**step, "scale": size[::-1]}], _colour(step.get("pad_val", 0))
    )


def _shrink_and_letterbox(first: Step, second: Step) -> Geometry:
    _settings(first, ("scale",), keep_ratio=True)
    if second.get("allow_scale_up", True):
        raise RequestError(
            "The test pipeline's LetterResize may enlarge the image a second time.",
            "Set its allow_scale_up=False, as the stock configs do.",
        )
    geometry = _letterbox(second)
    size, letterbox = geometry.fields["size"], geometry.resized_for
    if _pair(first["scale"]) != size:
        raise RequestError(
            "The test pipeline's two resize steps have different sizes.", "Give them one size."
        )
    if size[0] != size[1]:
        geometry.literal = False
        note("The test pipeline resizes an upright image twice. The bundle does it in one step.")
    geometry.fields |= {
        "resize": "fit-down",
        "enlarges": True,
        "interpolation": "bilinear",
        "shrinking_interpolation": "area",
    }
    geometry.resized_for = lambda image, size: [
        {**first, "scale": _limits(image, size)},
        *letterbox(image, size),
    ]
    return geometry


def _resize_and_crop(resize: Step, crop: Step) -> Geometry:
    _settings(crop, ("crop_size",), auto_pad=False)
    by_edge = kind_of(resize) == "ResizeEdge"
    _settings(
        resize,
        ("scale", "interpolation", "backend"),
        **({"edge": "short"} if by_edge else {"keep_ratio": False}),
    )
    size, resized = _pair(crop["crop_size"]), _pair(resize["scale"])
    if size[0] != size[1] or resized[0] != resized[1] or resized < size:
        raise RequestError(
            f"The test pipeline crops {size} from {resized}, which is not supported.",
            "Both must be square, and the crop no larger.",
        )
    fraction = size[0] / resized[0]
    while math.floor(size[0] / fraction) < resized[0]:  # the division must give the side back
        fraction = math.nextafter(fraction, 0)

    def resized_for(image: Size, size: Size) -> list[Step]:
        goal = [math.floor(side / fraction) for side in size]
        if by_edge and goal[0] == goal[1]:
            return [{**resize, "scale": goal[0]}, {**crop, "crop_size": size[::-1]}]
        if by_edge:  # it has no form for two different sides
            shrink = min(image[0] / goal[0], image[1] / goal[1])
            goal = [round(side / shrink) for side in image]
        plain = {key: value for key, value in resize.items() if key != "edge"}
        return [
            {**plain, "type": "Resize", "scale": (goal[1], goal[0])},
            {**crop, "crop_size": size[::-1]},
        ]

    fields = {"size": size, "resize": "cover" if by_edge else "stretch", "crop_fraction": fraction}
    return Geometry({**fields, "placement": "center", **_method(resize)}, resized_for)


def _crop_then_resize(step: Step) -> Geometry:
    _settings(step, ("crop_size", "crop_padding", "interpolation", "backend"))
    side = step["crop_size"]
    fields = {"size": (side, side), "resize": "crop-first", **_method(step, "bicubic")}
    fields["crop_fraction"] = side / (side + step.get("crop_padding", 32))
    return Geometry(fields, lambda image, size: [step], fixed=True)


def _centre_pad(step: Step) -> Geometry:
    supported = ("mean", "std", "to_rgb", "test_pad_mode", "test_pad_add_pix")
    _settings(
        {"test_mode": False, **step},
        supported,
        test_mode=True,
        ratios=None,
        border=None,
        crop_size=None,
    )
    (mode, value), added = (
        step.get("test_pad_mode", ("logical_or", 127)),
        step.get("test_pad_add_pix", 0),
    )
    if mode == "logical_or" and added != 1:
        raise RequestError(
            "The test pipeline pads to an odd size, which is not supported.",
            "Set its test_pad_add_pix to 1.",
        )
    geometry = _unchanged()
    geometry.fields["placement"] = "center-up"
    geometry.fields["varying"] |= (
        {"multiple": value + 1, "least_padding": 1} if mode == "logical_or" else {"multiple": value}
    )
    geometry.pad_colour = tuple(float(int(each)) for each in step["mean"])[
        :: -1 if step.get("to_rgb") else 1
    ]
    return geometry


_PIPELINES: dict[tuple[str, ...], Callable[..., Geometry]] = {
    (): _unchanged,
    ("Resize",): _resize,
    ("Resize", "Pad"): _resize_and_pad,
    ("Resize", "CenterCrop"): _resize_and_crop,
    ("ResizeEdge", "CenterCrop"): _resize_and_crop,
    ("EfficientNetCenterCrop",): _crop_then_resize,
    ("FixShapeResize",): _fix_shape,
    ("RescaleToHeight",): _to_height,
    ("RescaleToHeight", "PadToWidth"): _to_height_and_pad,
    ("ShortScaleAspectJitter",): _to_short_side,
    ("LetterResize",): _letterbox,
    ("YOLOv5KeepRatioResize", "LetterResize"): _shrink_and_letterbox,
    ("RandomCenterCropPad",): _centre_pad,
}
