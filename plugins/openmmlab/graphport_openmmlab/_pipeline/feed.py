"""A config's pre-processing: its description, and the codebase's own run of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError

from graphport.plugin import RequestError, brief
from graphport_openmmlab._options import ResizeOptions
from graphport_openmmlab._pipeline.geometry import centred, read_geometry
from graphport_openmmlab._pipeline.steps import (
    Step,
    ignores_orientation,
    image_steps,
    kind_of,
    loads_grey,
)
from graphport_vision import Canvas, Preprocess, SizeRule

# At test time each of these orders the colours, normalises, pads to a multiple, and no more.
_PREPROCESSORS = (
    "BaseDataPreprocessor",
    "ImgDataPreprocessor",
    "DetDataPreprocessor",
    "YOLOv5DetDataPreprocessor",
    "PPYOLOEDetDataPreprocessor",
    "ClsDataPreprocessor",
    "SegDataPreProcessor",
    "TextDetDataPreprocessor",
    "TextRecogDataPreprocessor",
)
_PACKERS = {
    "mmdet": "mmdet.PackDetInputs",
    "mmyolo": "mmdet.PackDetInputs",
    "mmrotate": "mmdet.PackDetInputs",
    "mmpretrain": "PackInputs",
    "mmseg": "PackSegInputs",
    "mmocr": "PackTextDetInputs",
}
_META_KEYS = ("ori_shape", "img_shape", "scale_factor", "pad_param", "border", "moved_by")


def _pillow_grey(image: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(Image.fromarray(image[..., ::-1]).convert("L"))


def _channels(model: Any) -> int:
    """One if the first convolution takes one, and else three."""
    layers = getattr(model, "wrapped_model", model)
    first = getattr(layers, "preprocessor", None) or getattr(layers, "backbone", layers)
    stem = next((each for each in first.modules() if isinstance(each, torch.nn.Conv2d)), None)
    # YOLOX's Focus puts four pixels side by side.
    folded = 4 if any(type(each).__name__ == "Focus" for each in first.modules()) else 1
    return 1 if stem and stem.in_channels == folded else 3


class Pipeline:
    """A test pipeline: described as a ``Preprocess``, and run by its codebase as the reference."""

    def __init__(
        self, config: Mapping[str, Any], codebase: str, model: Any, asked: ResizeOptions
    ) -> None:
        self._codebase, self._letterbox = codebase, asked.letterbox
        self._preprocessor = preprocessor = model.data_preprocessor
        self._steps, self._grey = image_steps(config), loads_grey(config, _channels(model))
        self._upright = not ignores_orientation(config)
        self._reads_text = type(preprocessor).__name__ == "TextRecogDataPreprocessor"
        try:
            self._geometry = read_geometry(self._steps, stretch=asked.stretch)
            if asked.letterbox:
                self._geometry = centred(self._geometry, self._steps)
            self.preprocess, multiple = self._describe()
        except (KeyError, TypeError, ValueError, ValidationError) as error:
            raise RequestError(
                f"The test pipeline's settings cannot be used. {brief(error)}",
                "Check the sizes, colours and interpolation of its steps.",
            ) from error
        self.size_rule = SizeRule(multiple=multiple, fixed=self._geometry.fixed)

    def prepare(self, image: NDArray[Any], canvas: Canvas) -> tuple[torch.Tensor, list[Any]]:
        """The input tensor and the data sample, from the codebase's transforms and preprocessor."""
        import mmcv
        from mmengine.dataset import Compose
        from mmengine.registry import DefaultScope

        rule, size = self.preprocess, (image.shape[0], image.shape[1])
        as_it_is = canvas.own or (
            canvas.size == rule.size and not rule.varying and self._geometry.literal
        )
        steps = self._steps if as_it_is else self._geometry.resized_for(size, canvas.size)
        if as_it_is and rule.placement == "center-up":  # its one step insists on floats
            image = image.astype(np.float32)
        if self._grey:
            image = mmcv.bgr2gray(image) if rule.library == "opencv" else _pillow_grey(image)
        with DefaultScope.overwrite_default_scope(self._codebase):
            results = Compose([self._scoped(step) for step in steps])(
                {"img": image, "img_shape": size, "ori_shape": size}
            )
            if self._letterbox or (rule.placement == "center-up" and not as_it_is):
                self._centre(results, canvas.size)
            results.setdefault("scale_factor", (1.0, 1.0))
            content = results["img"].shape[:2]
            meta_keys = [key for key in _META_KEYS if key in results]
            packer = {"type": _PACKERS[self._codebase], "meta_keys": meta_keys}
            if self._reads_text:
                packer = {"type": "PackTextRecogInputs", "meta_keys": [*meta_keys, "valid_ratio"]}
            packed = Compose([packer])(results)
        batch = self._preprocessor({key: [value] for key, value in packed.items()}, False)
        tensor = torch.stack(list(batch["inputs"])).float()
        if tensor.shape[2:] != canvas.size or canvas.pad_value != rule.pad_value:
            tensor = self._pad(tensor[..., : content[0], : content[1]], canvas)
        below, right = canvas.size[0] - content[0], canvas.size[1] - content[1]
        padding = {
            "batch_input_shape": canvas.size,
            "pad_shape": canvas.size,
            "img_padding_size": (0, right, 0, below),
        }
        batch["data_samples"][0].set_metainfo(padding)
        return tensor, batch["data_samples"]

    def _scoped(self, step: Step) -> Step:
        """A user's transform of the same name, or a dotted path, must not stand in for it."""
        from_mmdet = self._codebase in ("mmyolo", "mmrotate") and kind_of(step) not in (
            "LetterResize",
            "YOLOv5KeepRatioResize",
        )
        return {**step, "type": f"mmdet.{kind_of(step)}" if from_mmdet else kind_of(step)}

    def _centre(self, results: dict[str, Any], size: tuple[int, int]) -> None:
        """A letterbox, or CenterNet's padding, for which its transform takes no size."""
        height, width = results["img"].shape[:2]
        up = not self._letterbox
        top, left = (size[0] - height + up) // 2, (size[1] - width + up) // 2
        padded = np.full((*size, 3), self._geometry.pad_colour, np.uint8)
        padded[top : top + height, left : left + width] = results["img"]
        results.update(img=padded, img_shape=size)
        if not self._letterbox:
            results["border"] = np.array([top, top + height, left, left + width], np.float32)
        elif self._codebase == "mmyolo":  # whose heads undo it
            margins = [top, size[0] - top - height, left, size[1] - left - width]
            results["pad_param"] = np.array(margins, np.float32)
        else:
            results["moved_by"] = (left, top)

    def _pad(self, tensor: torch.Tensor, canvas: Canvas) -> torch.Tensor:
        rule = self.preprocess
        colour = (torch.tensor(canvas.pad_value) - torch.tensor(rule.mean)) / torch.tensor(rule.std)
        padded = colour[: rule.channels].float().view(1, -1, 1, 1).repeat(1, 1, *canvas.size)
        padded[..., : tensor.shape[2], : tensor.shape[3]] = tensor
        return padded

    def _describe(self) -> tuple[Preprocess, int]:
        """The description, and the multiple to which the pipeline pads."""
        source, geometry = self._preprocessor, self._geometry
        kind = type(source)
        if kind.__name__ not in _PREPROCESSORS or not kind.__module__.startswith("mm"):
            raise RequestError(
                f"The data preprocessor {kind.__name__} is not supported.",
                f"The supported ones are: {', '.join(_PREPROCESSORS)}.",
            )
        at_test = getattr(source, "test_cfg", None) or {}
        if at_test.get("size"):
            raise RequestError(
                "The data preprocessor's test_cfg.size is not supported.",
                "Use test_cfg.size_divisor.",
            )
        normalises = getattr(source, "_enable_normalize", False)
        mean, std = (
            np.broadcast_to(getattr(source, name).flatten().numpy() if normalises else neutral, 3)
            for name, neutral in (("mean", 0.0), ("std", 1.0))
        )
        rgb = any(
            getattr(source, name, False)
            for name in ("_channel_conversion", "channel_conversion", "to_rgb")
        )
        divisor = at_test.get("size_divisor") or getattr(source, "pad_size_divisor", 1)

        fields = dict(geometry.fields)
        own_multiple = fields.get("varying", {}).get("multiple", 1)
        if "varying" in fields:
            multiple = math.lcm(own_multiple, divisor)
            fields["varying"] = {**fields["varying"], "multiple": multiple}
            fields["size"] = tuple(math.ceil(side / multiple) * multiple for side in fields["size"])
            pads_twice = geometry.pad_colour is not None and multiple != own_multiple
        else:
            if not geometry.literal and (self._letterbox or fields["resize"] == "stretch"):
                fields["size"] = tuple(-(-side // divisor) * divisor for side in fields["size"])
            multiple, pads_twice = divisor, any(side % divisor for side in fields["size"])
        if pads_twice:
            raise RequestError(
                "The data preprocessor pads the test pipeline's image again, "
                f"to a multiple of {divisor}.",
                "Give the pipeline sizes that are multiples of that.",
            )
        if geometry.pad_colour:
            fields["pad_value"] = geometry.pad_colour[:: -1 if rgb else 1]
        elif "varying" in fields:  # the preprocessor pads, after it has normalised
            fill = getattr(source, "pad_value", getattr(source, "pad_val", 0))
            fields["pad_value"] = (mean + fill * std).tolist()
        colours = {
            "color_order": "grey" if self._grey else "RGB" if rgb else "BGR",
            "exif_orientation": self._upright,
            "mean": mean.tolist(),
            "std": std.tolist(),
        }
        return Preprocess.model_validate(fields | colours), multiple
