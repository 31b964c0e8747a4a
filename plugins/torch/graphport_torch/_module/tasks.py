"""A module whose task and pre-processing the user has named."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any, cast

import torch
from pydantic import ValidationError

from graphport.plugin import RequestError, Task, TensorSpec, find_record, note
from graphport_torch._module.flat import FlatModule
from graphport_torch._module.options import ModuleOptions
from graphport_vision import ImageModel

_SMALLEST_SIDE = 32
_PREPROCESS = "preprocess={'size': (224, 224), 'mean': (124, 116, 104), 'std': (58, 57, 57)}"


def example_for(options: ModuleOptions) -> Any:
    if options.example_inputs is not None:
        return options.example_inputs
    if "size" not in (given := options.preprocess or {}):
        raise RequestError(
            "The input's size is not known.", f"Give example_inputs, or {_PREPROCESS}."
        )
    channels = 1 if given.get("color_order") == "grey" else 3
    return torch.zeros(1, channels, *_sides(given["size"]))


def describe(flat: FlatModule, options: ModuleOptions) -> dict[str, Any]:
    assert options.task
    kind = _description_class(options.task)
    images, *others = flat.inputs.values()
    if others or images.ndim != 4 or not images.is_floating_point():
        raise RequestError(
            f"For {options.task} the module must take one tensor, of floats [B, 3, H, W].",
            "Wrap it in a module that does, or leave task out.",
        )
    shapes = [list(each.shape) for each in flat.outputs.values()]
    specs = kind.module_outputs
    if len(shapes) != len(specs) or not all(map(_fits, specs, shapes)):
        wanted = ", and ".join(
            f"{s.meaning or s.name} [{', '.join(map(str, s.shape))}]" for s in specs
        )
        raise RequestError(
            f"For {options.task} the module must return {wanted}. It returns {shapes}.",
            "Wrap it in a module that does, or leave task out.",
        )
    pairs = zip(specs, shapes, strict=True)
    axes = {axis: n for spec, shape in pairs for axis, n in zip(spec.shape, shape, strict=True)}
    own, count = kind.for_module(axes.get("classes", 0))
    rule = _preprocess(options.preprocess or {}, images.shape[2:])
    values = {"preprocess": rule, "size_rule": {"smallest": min(_SMALLEST_SIDE, *rule["size"])}}
    try:
        description = kind.model_validate(values | own | (options.task_settings or {}))
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(
            f"{'.'.join(map(str, first['loc']))} cannot be used: {first['msg']}.",
            f"The `schema` command lists the keys. An example is {_PREPROCESS}.",
        ) from error
    note(
        "Verification uses the pre-processing that you named for both the original and the "
        "converted model. "
        "The `eval` command shows whether it is the one that the module was trained with."
    )
    return {
        "outputs": tuple(spec.name for spec in specs),
        "description": description.as_json(),
        "labels": tuple(map(str, range(count))),
    }


def _description_class(task: str) -> type[ImageModel]:
    for kind in map(resolve_name, find_record(Task, task).described_by):
        if issubclass(kind, ImageModel) and kind.module_outputs:
            return cast("type[ImageModel]", kind)
    raise RequestError(
        f"A plain module cannot be given the task {task}.",
        "Convert it with a loader that describes such models, or leave task out.",
    )


def _fits(spec: TensorSpec, shape: list[int]) -> bool:
    pairs = zip(spec.shape, shape, strict=False)
    return len(shape) == len(spec.shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def _sides(size: Any) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise RequestError(f"preprocess cannot have the size {size!r}.", "Give (height, width).")
    return sides


def _preprocess(given: dict[str, Any], size: Any) -> Any:
    deviations = given.get("std")
    if isinstance(deviations, tuple | list) and all(0 < float(n) < 1 for n in deviations):
        raise RequestError(
            f"preprocess has the std {deviations}, which is for pixels from 0 to 1.",
            "Multiply mean and std by 255.",
        )
    rule = {"resize": "stretch", "color_order": "RGB", **given}
    return rule | {"size": _sides(given.get("size", tuple(size)))}
