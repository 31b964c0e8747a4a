"""The second input of a model that must know where the padding starts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphport.plugin import Plan, Tensors, TensorSpec

IMAGE_SIZES = "image_sizes"
SIZES_SNIPPET = "inputs.append(np.array([[h, w]], np.int32))  # without the padding\n"


def with_image_sizes(plan: Plan) -> Plan:
    spec = TensorSpec(
        name=IMAGE_SIZES,
        dtype="int32",
        shape=(plan.inputs[0].shape[0], 2),
        meaning="height and width of each resized image, which lies at the top left of the input",
    )
    return replace(plan, inputs=(*plan.inputs, spec))


def image_sizes(sample: Tensors) -> Tensors:
    """That input, for one sample."""
    _, _, width, height = sample["content"]
    return {IMAGE_SIZES: np.array([[height, width]], np.int32)}
