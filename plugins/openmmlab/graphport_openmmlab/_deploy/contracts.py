"""The tensors that mmdeploy's clients read, such as ``dets`` and ``labels``, or ``output``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, declare, input_specs, output_specs
from graphport.plugin import Conversion, RequestError, Tensors, TensorSpec
from graphport_openmmlab._deploy.config import DeployConfig
from graphport_openmmlab._deploy.layouts import LAYOUTS, Output, kind_of_outputs, output
from graphport_vision import Detector

_CUT = ("boxes", "raw")


def attach(
    graph: onnx.ModelProto, conversion: Conversion, config: DeployConfig | None = None
) -> onnx.ModelProto:
    """Give a graph mmdeploy's tensors, with the config's names or else the usual ones."""
    description = conversion.plan.description
    form = (kind_of_outputs(description), description.get("outputs", ""))
    known = "preprocess" in description and form in (*LAYOUTS, _CUT)
    if not known or description["embed_preprocess"] or len(input_specs(graph)) > 1:
        raise RequestError(
            "mmdeploy's tensors are a normalised image and a model's final results.",
            "Choose options, and a backend, that leave those in the graph.",
        )
    editor, (image,) = GraphEditor(graph, "mmdeploy"), input_specs(graph)
    own = {spec.name: spec for spec in (image, *output_specs(graph))}
    if form == _CUT:
        maps = _whole_yolo_maps(editor, {name: own[name].shape for name in own}, description)
        outputs = [
            output(f"pred_maps.{level}", value, "float32", shape, _YOLO_MEANING)
            for level, (value, shape) in enumerate(maps)
        ]
    else:
        outputs = [part.make(editor, own) for part in LAYOUTS[form]]
    if config and config.backend == "tensorrt":
        outputs = [_as_int32(editor, *each) for each in outputs]
    values = [editor[image.name], *(value for value, _ in outputs)]
    specs = [image.model_copy(update={"name": "input"}), *(spec for _, spec in outputs)]
    if config:
        specs = _as_configured(specs, config)
    for value, spec in zip(values, specs, strict=True):
        if value.name == spec.name:
            continue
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


def _as_int32(editor: GraphEditor, value: ir.Value, spec: TensorSpec) -> Output:
    """mmdeploy's engines are TensorRT 8's, which has no int64, and their clients read int32."""
    if spec.dtype != "int64":
        return value, spec
    return editor.cast(value, "int32"), spec.model_copy(update={"dtype": "int32"})


def _as_configured(specs: Sequence[TensorSpec], config: DeployConfig) -> list[TensorSpec]:
    """The input's spec and the outputs', with the config's names and axis labels."""
    width, height = config.onnx.input_shape or (None, None)
    if width and 3 not in config.axes[config.input] and specs[0].shape[2:] != (height, width):
        raise RequestError(
            f"input_shape is {height}x{width}, and the backend's settings give {specs[0]}.",
            "Make the two agree in the deploy config.",
        )
    if len(config.outputs) != len(specs) - 1 and not config.cut:
        raise RequestError(
            f"The deploy config is for the outputs {', '.join(config.outputs)}, "
            f"and the model has {', '.join(spec.name for spec in specs[1:])}.",
            "Give the deploy config for this kind of model.",
        )
    if len(config.outputs) != len(specs) - 1:
        raise RequestError(
            f"partition_config's output_names has {len(config.outputs)} names, "
            f"and the cut has {len(specs) - 1} outputs.",
            "Give one name for each.",
        )
    asked = {label: specs[0].shape[axis] for axis, label in config.axes[config.input].items()}
    renamed = {dim: label for label, dim in asked.items() if isinstance(dim, str)}
    configured = []
    for spec, name in zip(specs, (config.input, *config.outputs), strict=True):
        shape = [renamed.get(str(dim), dim) for dim in spec.shape]
        for axis, label in config.axes[name].items():
            # Stock configs give the input's labels to axes of other lengths, or that are not there.
            if label not in asked and axis < len(shape):
                shape[axis] = label
        configured.append(spec.model_copy(update={"name": name, "shape": tuple(shape)}))
    return configured


def read(outputs: Tensors, feeds: Tensors, description: Mapping[str, Any]) -> Tensors:
    """Back to the task's outputs, so that verification and ``run`` go through these tensors."""
    form = (kind_of_outputs(description), description["outputs"])
    if form == _CUT:
        return _split_yolo_maps(outputs, description)
    parts = zip(LAYOUTS[form], outputs.values(), strict=True)
    return {name: each for part, array in parts for name, each in part.read(array).items()}


_YOLO_MEANING = (
    "for each anchor: x, y, width, height, objectness and the classes, all before sigmoid"
)


def _whole_yolo_maps(
    editor: GraphEditor, shapes: Mapping[str, tuple[int | str, ...]], description: Mapping[str, Any]
) -> list[tuple[ir.Value, tuple[int | str, ...]]]:
    """YOLOv3 at mmdeploy's mark: each level's map, as its last convolution gives it."""
    decoding = Detector.model_validate(description).decoding
    if decoding.coder != "yolov3":
        raise RequestError(
            "The deploy config cuts the model at yolo_head, a mark that only YOLOv3 has.",
            "For another detector's maps, use the main command, with --outputs raw.",
        )
    maps = []
    for level in decoding.levels:
        value = editor[level.scores]
        while (node := value.producer()) and node.op_type != "Conv" and node.inputs[0]:
            value = node.inputs[0]
        batch, _, *sides = shapes[level.scores]
        maps.append((value, (batch, len(level.priors) * (5 + decoding.classes), *sides)))
    return maps


def _split_yolo_maps(outputs: Tensors, description: Mapping[str, Any]) -> Tensors:
    levels = Detector.model_validate(description).decoding.levels
    parts = {}
    for level, whole in zip(levels, outputs.values(), strict=True):
        batch, _, *sides = whole.shape
        by_anchor = whole.reshape(batch, len(level.priors), -1, *sides)
        places = {level.scores: slice(5, None), level.boxes: slice(4), level.factors: slice(4, 5)}
        for name, place in places.items():
            parts[str(name)] = by_anchor[:, :, place].reshape(batch, -1, *sides)
    return parts
