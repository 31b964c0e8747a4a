"""A pose model's pre-processing: its description, and mmpose's own run of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError

from graphport.plugin import RequestError, brief
from graphport_openmmlab._options import ResizeOptions
from graphport_openmmlab._parts import Built, require_known
from graphport_openmmlab._pipeline.steps import Step, image_steps, kind_of
from graphport_vision import Preprocess

# They pack the result or change its annotations; none changes a pixel.
_PLUMBING = ("PackPoseInputs", "KeypointConverter", "GenerateTarget")


class PosePipeline:
    """``kinds`` are the steps that it must have. ``transforms`` has them, built by mmpose."""

    def __init__(self, built: Built, kinds: Sequence[str]) -> None:
        from mmpose.registry import TRANSFORMS

        if built.request.read(ResizeOptions).stretch:
            raise RequestError("--stretch does not apply to a pose model.", "Leave it out.")
        self._preprocessor = built.model.data_preprocessor
        require_known(
            self._preprocessor, "forward", ("PoseDataPreprocessor", "ImgDataPreprocessor")
        )
        steps = _steps(built)
        if list(map(kind_of, steps)) != list(kinds):
            raise RequestError(
                f"The test pipeline has the steps {', '.join(map(kind_of, steps)) or '(none)'}.",
                f"For this kind of model, only {' and then '.join(kinds)} is supported.",
            )
        try:
            self.transforms = [TRANSFORMS.build({**step, "type": kind_of(step)}) for step in steps]
        except (AssertionError, TypeError, ValueError) as error:
            raise _unusable(error) from error

    @property
    def multiple(self) -> int:
        """The data preprocessor pads to a multiple of this."""
        return int(self._preprocessor.pad_size_divisor)

    def describe(self, pad_colour: Any = (0, 0, 0)) -> Preprocess:
        """``pad_colour`` is in BGR order."""
        source = self._preprocessor
        mean, std = (
            np.broadcast_to(getattr(source, name).flatten() if source._enable_normalize else one, 3)
            for name, one in (("mean", 0.0), ("std", 1.0))
        )
        rgb = source._channel_conversion
        try:
            width, height = self.transforms[-1].input_size
            rule = Preprocess(
                size=(height, width),
                resize="fit",
                placement="center",
                color_order="RGB" if rgb else "BGR",
                pad_value=tuple(pad_colour)[:: -1 if rgb else 1],
                mean=mean.tolist(),
                std=std.tolist(),
            )
        except (TypeError, ValueError, ValidationError) as error:
            raise _unusable(error) from error
        if any(side % self.multiple for side in rule.size):
            raise RequestError(
                f"The data preprocessor pads the input again, to a multiple of {self.multiple}.",
                "Give the pipeline an input_size that is a multiple of that.",
            )
        return rule

    def prepare(self, image: NDArray[Any], **known: Any) -> tuple[torch.Tensor, list[Any]]:
        """The input tensor and the data sample. ``known`` is what a data set would add."""
        from mmpose.datasets.transforms import PackPoseInputs

        results = {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]} | known
        for transform in (*self.transforms, PackPoseInputs()):
            results = transform(results)
        batch = self._preprocessor({key: [value] for key, value in results.items()}, False)
        return batch["inputs"], batch["data_samples"]


def _steps(built: Built) -> list[Step]:
    # A combined data set has the pipeline itself, and its parts only convert their annotations.
    own = ((built.config.get("test_dataloader") or {}).get("dataset") or {}).get("pipeline")
    steps = image_steps({"test_pipeline": own} if own else built.config)
    for step in steps:
        colours = step.get("color_type", "color")
        if kind_of(step) == "LoadImage" and (colours != "color" or step.get("to_float32")):
            raise RequestError(
                f"The test pipeline loads images with {step}.",
                "Only colour images of bytes are supported.",
            )
    return [step for step in steps if kind_of(step) not in ("LoadImage", *_PLUMBING)]


def _unusable(error: Exception) -> RequestError:
    return RequestError(
        f"The test pipeline's settings cannot be used. {brief(error)}",
        "Check the sizes and colours of its steps.",
    )
