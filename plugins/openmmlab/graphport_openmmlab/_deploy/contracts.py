"""The tensors that mmdeploy's clients read: ``dets`` and ``labels``, or ``output``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, declare, input_specs, output_specs
from graphport.plugin import Conversion, RequestError, Tensors, TensorSpec
from graphport_openmmlab._deploy import yolo_maps
from graphport_openmmlab._deploy.config import DeployConfig

_Shape = tuple[int | str, ...]
_Output = tuple[ir.Value, TensorSpec]


def _output(name: str, value: ir.Value, dtype: str, shape: _Shape, meaning: str) -> _Output:
    return value, TensorSpec(name=name, dtype=dtype, shape=shape, meaning=meaning)


def _detections(editor: GraphEditor, shapes: Mapping[str, _Shape]) -> list[_Output]:
    scores = editor.along("Unsqueeze", editor["scores"], [2])
    dets = editor.op("Concat", editor["boxes"], scores, axis=2)
    labels = editor.cast(editor["labels"], "int64")
    rows = shapes["scores"]
    meaning = "x1, y1, x2, y2 in the input's pixels, and the score; best first, spare rows are 0"
    return [
        _output("dets", dets, "float32", (*rows, 5), meaning),
        _output("labels", labels, "int64", rows, "the class, from 0; -1 in spare rows"),
    ]


def _scores(editor: GraphEditor, shapes: Mapping[str, _Shape]) -> list[_Output]:
    scores = editor.op("Identity", editor["scores"])
    return [_output("output", scores, "float32", shapes["scores"], "a score for each class")]


def _mask(editor: GraphEditor, shapes: Mapping[str, _Shape]) -> list[_Output]:
    batch, *sides = shapes["mask"]
    mask = editor.cast(editor.along("Unsqueeze", editor["mask"], [1]), "int64")
    return [_output("output", mask, "int64", (batch, 1, *sides), "each pixel's class, from 0")]


def _maps(
    description: Mapping[str, Any], editor: GraphEditor, shapes: Mapping[str, _Shape]
) -> list[_Output]:
    return [
        _output(f"pred_maps.{level}", value, "float32", shape, yolo_maps.MEANING)
        for level, (value, shape) in enumerate(yolo_maps.whole_maps(editor, shapes, description))
    ]


#: By task, and by the form of its outputs.
_LAYOUTS = {
    ("detection", "final"): _detections,
    ("classification", "final"): _scores,
    ("segmentation", "final"): _mask,
    ("segmentation", "decoded"): _scores,
}


def attach(
    graph: onnx.ModelProto, conversion: Conversion, config: DeployConfig | None = None
) -> onnx.ModelProto:
    """Tensors and axes have the names that the config gives, and else mmdeploy's usual ones."""
    description = conversion.plan.description
    form = (conversion.model.task, description.get("outputs", ""))
    layout = partial(_maps, description) if form == ("detection", "raw") else _LAYOUTS.get(form)
    if layout is None or description["embed_preprocess"]:
        raise RequestError(
            "mmdeploy's tensors are a normalised image and a model's final results.",
            "Choose options, and a backend, that leave those in the graph.",
        )
    editor = GraphEditor(graph, "mmdeploy")
    outputs = layout(editor, {spec.name: spec.shape for spec in output_specs(graph)})
    (image,) = input_specs(graph)
    values = [editor[image.name], *(value for value, _ in outputs)]
    specs = [image.model_copy(update={"name": "input"}), *(spec for _, spec in outputs)]
    if config:
        specs = _as_configured(specs, config)
    for spec in specs:
        if spec.name in conversion.model.outputs:
            raise RequestError(
                f"Verification reads an inner tensor named {spec.name!r}.", "Choose another name."
            )
        with suppress(KeyError):  # no other tensor has that name
            editor[spec.name].name = f"mmdeploy/inner_{spec.name}"
    values[0].name = specs[0].name
    editor.set_outputs(list(zip(values[1:], specs[1:], strict=True)))
    finished = editor.finish()
    declare(finished, specs[:1])
    return finished


def _as_configured(specs: Sequence[TensorSpec], config: DeployConfig) -> list[TensorSpec]:
    """The input's spec and the outputs', with the config's names and axis labels."""
    width, height = config.onnx.input_shape or (None, None)
    if width and 2 not in config.axes[config.input] and specs[0].shape[2:] != (height, width):
        raise RequestError(
            f"input_shape is {height}x{width}, and the backend's settings give {specs[0]}.",
            "Make the two agree in the deploy config.",
        )
    if len(config.outputs) != len(specs) - 1:
        raise RequestError(
            f"partition_config's output_names has {len(config.outputs)} names, "
            f"and the cut has {len(specs) - 1} outputs.",
            "Give one name for each.",
        )
    asked = {label: specs[0].shape[axis] for axis, label in config.axes[config.input].items()}
    renamed = {dim: label for label, dim in asked.items() if isinstance(dim, str)}
    # Where the model or the backend holds an axis to one length, the file says so.
    fixed = {label for label, dim in asked.items() if isinstance(dim, int)}
    configured = []
    for spec, name in zip(specs, (config.input, *config.outputs), strict=True):
        shape = [renamed.get(str(dim), dim) for dim in spec.shape]
        for axis, label in config.axes[name].items():
            if label not in fixed:
                shape[axis] = label
        configured.append(spec.model_copy(update={"name": name, "shape": tuple(shape)}))
    return configured


def read(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    """Back to the task's outputs, so that verification and ``run`` go through these tensors."""
    if description["outputs"] == "raw":
        return yolo_maps.split_maps(outputs, description)
    first, *others = outputs.values()
    if others:
        labels = others[0].astype(np.int32)
        return {
            "num_dets": (labels >= 0).sum(axis=1, keepdims=True, dtype=np.int32),
            "boxes": first[..., :4],
            "scores": first[..., 4],
            "labels": labels,
        }
    return {"mask": first[:, 0].astype(np.int32)} if first.dtype == np.int64 else {"scores": first}
