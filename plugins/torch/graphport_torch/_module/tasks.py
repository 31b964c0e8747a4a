"""A module whose task and pre-processing the user has named."""

from __future__ import annotations

from typing import Any

import torch

from graphport.plugin import Request, RequestError, note
from graphport_torch._module.finished import finished_detector
from graphport_torch._module.flat import FlatModule
from graphport_torch._module.options import AllOptions


def example_for(options: AllOptions) -> Any:
    if options.example_inputs is not None:
        return options.example_inputs
    if "size" not in (given := options.stated):
        raise RequestError(
            "The input's size is not known.",
            "Give example_inputs, or "
            "preprocess={'size': (224, 224), 'mean': (124, 116, 104), 'std': (58, 57, 57)}.",
        )
    return torch.zeros(1, 1 if given.get("color_order") == "grey" else 3, *given["size"])


def describe(flat: FlatModule, options: AllOptions, request: Request) -> dict[str, Any]:
    kind = options.description_class()
    images, *others = flat.inputs.values()
    if others or images.ndim != 4 or not images.is_floating_point():
        raise RequestError(
            f"For {options.task} the module must take one tensor, of floats [B, 3, H, W].",
            "Wrap it in a module that does, or leave task out.",
        )
    if options.task == "detection" and (finished := finished_detector(flat, request)):
        flat.network, own, count = finished
    else:
        shapes = [each.shape for each in flat.outputs.values()]
        own, count = kind.for_module(options.classes_in(shapes))
    description = options.describe(kind, {"size": tuple(images.shape[2:])}, own)
    note(
        "Verification uses the pre-processing that you named for both the original and the "
        "converted model. "
        "The `eval` command shows whether it is the one that the module was trained with."
    )
    return {
        "outputs": tuple(spec.name for spec in kind.module_outputs),
        "description": description.as_json(),
        "labels": tuple(map(str, range(count))),
    }
