"""An image processor as a description, and as the reference for that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from graphport.plugin import RequestError
from graphport_transformers._pretrained import Pretrained
from graphport_vision import Canvas, Preprocess, SizeRule, Varying

Pixels = NDArray[np.uint8]
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
#: These rescale first, and so resize floats. The first does so without antialiasing.
_FLOAT_LIBRARIES = {"RfDetr": "opencv", "DINOv3ViT": "pillow"}
_CONVNEXT_STRETCHES_FROM = 384
_YOLOS_MULTIPLE = 16


@dataclass(frozen=True)
class Processing:
    processor: Any
    rule: Preprocess
    sizes: SizeRule

    @property
    def pads(self) -> bool:
        """Whether an input of another size than the image's own is padded, and has a mask."""
        return self.rule.resize == "fit-down"

    def __call__(self, image: Pixels, canvas: Canvas) -> dict[str, Any]:
        """The network's keywords, from the processor itself."""
        height, width = canvas.size
        size = {"height": height, "width": width}
        asked: dict[str, Any] = {}
        if self.pads and not canvas.own:
            limits = {"max_height": height, "max_width": width}
            asked = {"size": limits, "pad_size": size, "do_pad": True}
        elif not (canvas.own or self.sizes.fixed):
            asked = {"size": size}
            asked |= (
                {"keep_aspect_ratio": False} if hasattr(self.processor, "keep_aspect_ratio") else {}
            )
        picture = Image.fromarray(np.ascontiguousarray(image[..., ::-1]))
        made = self.processor(images=picture, return_tensors="pt", **asked)
        if not self.pads:
            return {"pixel_values": made["pixel_values"]}
        mask = made.get("pixel_mask", torch.ones(1, height, width, dtype=torch.int64))
        colour = (np.array(canvas.pad_value) - self.rule.mean) / self.rule.std
        padding = torch.tensor(colour, dtype=torch.float32)[:, None, None]
        return {"pixel_values": made["pixel_values"].where(mask == 1, padding), "pixel_mask": mask}


def processing(model: Pretrained, masks: bool = False) -> Processing:
    """``masks`` says that the network takes a mask of the padding."""
    processor = model.processor
    family = type(processor).__name__.partition("ImageProcessor")[0]
    geometry, sizes = _geometry(processor, family, masks)
    resample = getattr(processor.resample, "value", processor.resample)
    scale = 1 / processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    flipped = getattr(processor, "do_flip_channel_order", False)
    unknown = [
        k for k in ("rescale_offset", "include_top", "size_divisor") if getattr(processor, k, 0)
    ]
    unknown += ["do_resize off"] * (not processor.do_resize)
    unknown += ["crop_pct"] * (family != "ConvNext" and bool(getattr(processor, "crop_pct", 0)))
    if (channels := getattr(model.network.config, "num_channels", 3)) != 3:
        unknown.append(f"num_channels={channels}")
    if not geometry or unknown or resample not in _INTERPOLATIONS:
        raise RequestError(
            f"graphport cannot reproduce what the {type(processor).__name__} of {model.name} does, "
            f"with {', '.join(unknown) or _sides(processor.size)}.",
            "Load the model in Python, and give it to graphport.convert with task and preprocess.",
        )
    mean, std = ((np.broadcast_to(each, 3) * scale).round(9).tolist() for each in (mean, std))
    rule = geometry | {
        "library": _FLOAT_LIBRARIES.get(family, "pillow"),
        "floats": family in _FLOAT_LIBRARIES,
        "interpolation": _INTERPOLATIONS[resample],
        "color_order": "BGR" if flipped else "RGB",
        "mean": mean,
        "std": std,
    }
    rule |= {"pad_value": mean} if rule["resize"] == "fit-down" else {}
    return Processing(processor, Preprocess.model_validate(rule), sizes)


def _sides(size: Any) -> dict[str, int]:
    return {key: value for key, value in dict(size or {}).items() if value}


def _geometry(processor: Any, family: str, masks: bool) -> tuple[dict[str, Any], SizeRule]:
    """Nothing, if it is not known."""
    size, fixed = _sides(processor.size if processor.do_resize else None), SizeRule(fixed=True)
    crop = _sides(processor.crop_size) if getattr(processor, "do_center_crop", False) else {}
    match size:
        case {"shortest_edge": short, "longest_edge": long} if not crop:
            step = _YOLOS_MULTIPLE if family == "Yolos" else 1
            varying = Varying(limits=(long, short), multiple=step, rounding="detr")
            rule = {"size": (short // step * step, long // step * step), "varying": varying}
            return rule | {"resize": "fit-down" if masks else "stretch"}, SizeRule(multiple=step)
        case {"shortest_edge": side} if family == "ConvNext":
            if side >= _CONVNEXT_STRETCHES_FROM:
                return {"size": (side, side), "resize": "stretch"}, fixed
            return _cropped("cover", int(side / processor.crop_pct), side), fixed
        case {"shortest_edge": side} if crop and side >= crop["height"] == crop["width"]:
            return _cropped("cover", side, crop["height"]), fixed
        case {"height": height, "width": width} if crop:
            if height == width >= crop["height"] == crop["width"]:
                return _cropped("stretch", height, crop["height"]), fixed
        case {"height": height, "width": width}:
            step = getattr(processor, "ensure_multiple_of", None) or 1
            rule = {"size": [round(n / step) * step for n in (height, width)], "resize": "stretch"}
            if getattr(processor, "keep_aspect_ratio", False):
                varying = Varying(limits=(height, width), multiple=step, rounding="dpt")
                return rule | {"varying": varying}, SizeRule(smallest=2 * step, multiple=step)
            return rule, SizeRule(multiple=step, one_size=True)
    return {}, fixed


def _cropped(resize: str, resized: int, side: int) -> dict[str, Any]:
    fraction = (
        side / (resized + 0.5) if resized > side else 1
    )  # the half keeps it from rounding down
    return {
        "size": (side, side),
        "resize": resize,
        "crop_fraction": fraction,
        "placement": "center-down",
    }
