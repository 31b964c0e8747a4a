"""From a module to a model about which only its tensors are known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from graphport.plugin import (
    Model,
    NetworkReference,
    Request,
    RequestError,
    Source,
    Tensors,
    TensorSpec,
)
from graphport_onnx import describe_tensors, image_axes
from graphport_torch._module import tasks
from graphport_torch._module.flat import FlatModule
from graphport_torch._module.options import AllOptions
from graphport_torch._state import reference_mode

_FOR_TENSORS = ("input_names", "output_names", "dynamic_axes")
_FOR_TASKS = ("preprocess", "task_settings")


def load(source: Source, request: Request) -> Model:
    if not isinstance(source.value, torch.nn.Module):
        raise RequestError(
            f"{source.text} is not a torch.nn.Module.",
            "Give the module itself to graphport.convert.",
        )
    options = request.read(AllOptions)
    for name in _FOR_TENSORS if options.task else _FOR_TASKS:
        if name in options.model_fields_set:
            how = "a model whose task is named" if options.task else "a model with no task"
            raise RequestError(f"{name} does not apply to {how}.", "Leave it out, or change task.")
    example = tasks.example_for(options) if options.task else options.example_inputs
    if example is None:
        raise RequestError(
            "A module needs example_inputs, to be traced with.",
            "Give a tensor, a tuple of its arguments, or a dict of its keywords.",
        )
    flat = FlatModule(source.value, example)
    described = (
        tasks.describe(flat, options, request) if options.task else _plain(flat, options, request)
    )
    return Model(
        name=source.text,
        task=options.task or "tensors",
        framework="torch",
        network=flat.network,
        reference=NetworkReference(partial(_run, flat.network, described["outputs"])),
        **described,
    )


def _plain(flat: FlatModule, options: AllOptions, request: Request) -> dict[str, Any]:
    inputs = _named("input_names", options.input_names, flat.inputs)
    outputs = _named("output_names", options.output_names, flat.outputs)
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise RequestError("Two tensors have one name.", "Change input_names or output_names.")
    example = {n: tensor.numpy() for n, tensor in zip(inputs, flat.inputs.values(), strict=True)}
    specs = [TensorSpec(name=n, dtype=a.dtype.name, shape=a.shape) for n, a in example.items()]
    dynamic = _dynamic_axes(specs, options.dynamic_axes or {}, request)
    for place, spec in enumerate(specs):
        shape = tuple(dynamic.get((spec.name, axis), n) for axis, n in enumerate(spec.shape))
        specs[place] = spec.model_copy(update={"shape": shape})
    return {"outputs": outputs, "example": example, "description": describe_tensors(specs, example)}


def _named(option: str, given: tuple[str, ...], own: Mapping[str, Any]) -> tuple[str, ...]:
    if given and (len(given) != len(own) or not all(given)):
        raise RequestError(
            f"{option} is {list(given)}, and the module has these {len(own)}: {', '.join(own)}.",
            "Give a name for each.",
        )
    return given or tuple(own)


def _dynamic_axes(
    specs: Sequence[TensorSpec], asked: Mapping[str, Mapping[int, str]], request: Request
) -> dict[tuple[str, int], str]:
    """The label of each dynamic axis. ``batch`` and ``size`` apply to inputs of equal length."""
    dynamic: dict[tuple[str, int], str] = {}
    images = [(spec, places) for spec in specs if (places := image_axes(spec))]
    lead = images[0][0] if images else specs[0]
    if "batch" in request.given:
        dynamic |= {
            (s.name, 0): "batch" for s in specs if s.shape and s.shape[:1] == lead.shape[:1]
        }
    for spec, (rows, columns) in images if "size" in request.given else ():
        if [spec.shape[rows], spec.shape[columns]] == [lead.shape[n] for n in images[0][1]]:
            dynamic |= {(spec.name, rows): "height", (spec.name, columns): "width"}
    ranks = {spec.name: len(spec.shape) for spec in specs}
    for name, axes in asked.items():
        for axis, label in axes.items():
            if not (0 <= axis < ranks.get(name, 0) and label.isidentifier()):
                raise RequestError(
                    f"dynamic_axes cannot call axis {axis} of {name!r} {label!r}.",
                    f"Give plain words for axes of these inputs: {'; '.join(map(str, specs))}.",
                )
            dynamic[name, axis] = label
    return dynamic


def _run(network: torch.nn.Module, names: Sequence[str], feeds: Tensors) -> Tensors:
    with reference_mode():
        outputs = network(*map(torch.tensor, feeds.values()))
    return {name: tensor.detach().numpy() for name, tensor in zip(names, outputs, strict=True)}
