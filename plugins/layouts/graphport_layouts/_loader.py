"""From an ONNX file, and what is said about it, to a model that takes images."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from graphport.graphs import opset_of, output_specs
from graphport.plugin import (
    Assumption,
    ConvertOptions,
    GraphportError,
    Loader,
    Model,
    NetworkReference,
    Request,
    RequestError,
    Source,
    SourceOptions,
    Task,
    Tensors,
    brief,
    find_record,
    note,
    readable,
)
from graphport_layouts import _mmdeploy, _ultralytics
from graphport_layouts._detectors import detector_keys, row_maker
from graphport_layouts._facts import AS_IT_IS, LETTERBOX, Facts
from graphport_layouts._file import INPUT, ImageFile
from graphport_layouts._layouts import MisfitError
from graphport_layouts._options import LayoutOptions
from graphport_vision import Classifier, Detector, SelectionOptions, SizeRule, TaskOptions
from graphport_vision.pose import as_pose_model

_DETECTING = ("detection", "rotated-detection")
_UNSTATED = {"mean": (0, 0, 0), "std": (255, 255, 255)}
_LINEAR = {"Add", "Conv", "Gemm", "MatMul"}
_RESHAPING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_SURE_SCORE, _MOST_TRIED = 0.25, 50


def load(source: Source, request: Request) -> Model:
    plain = find_record(Loader, "onnx").load(source, request)
    file, options = ImageFile(plain, Path(source.text)), request.read(TaskOptions)
    facts = _facts(file, request)
    options = options.model_copy(update={"task": facts.task})
    preprocess, keys = _input_of(file, facts, options)
    photos = _photos(options, preprocess)
    try:
        seen = list(map(file.run, photos))
    except GraphportError:
        raise
    except Exception as error:
        raise RequestError(
            f"{file.path} cannot take images of {list(photos[0].shape)}. {brief(error)}",
            "Give the size that it takes, as in --preprocess size=640x640.",
        ) from error

    if facts.task in _DETECTING:
        try:
            layout, own = detector_keys(file, facts, photos[0], seen, request)
        except MisfitError as error:
            raise _misfit(file, facts, error.cause) from None
        description: Any = options.describe(Detector, preprocess, keys | own)
        maker = row_maker(layout, description, facts, seen[0])
        read, attach, count = maker.read, maker.attach, description.decoding.classes
    else:
        kind = options.description_class()
        own, count = kind.for_module(options.classes_in([each.shape for each in seen[0].values()]))
        if kind is Classifier and _are_probabilities(file, seen):
            own = {"activation": "none"}
        description = options.describe(kind, preprocess, keys | own)
        read = attach = _renaming([spec.name for spec in kind.module_outputs])
    if facts.origin != Facts.origin and facts.labels and len(facts.labels) != count:
        raise _misfit(file, facts, f"{len(facts.labels)} classes, and these outputs have {count}")

    network = file.rewired(attach, read(seen[0], photos[0]))
    parts = {
        "task": facts.task,
        "description": description.as_json(),
        "labels": facts.labels if len(facts.labels) == count else tuple(map(str, range(count))),
    }
    if facts.keypoints[1] == 3 and count == 1:
        parts = as_pose_model(description, facts.keypoint_names)
    model = replace(
        plain,
        network=network,
        outputs=tuple(spec.name for spec in output_specs(network)),
        reference=NetworkReference(lambda feeds: read(file.run(feeds[INPUT]), feeds[INPUT])),
        files=(*plain.files, *facts.files),
        assumptions=_assumptions(facts, options),
        batch=file.batch(photos[0], facts.largest_batch, request.read(ConvertOptions).batch),
        opset=max(opset_of(network), plain.opset or 0),
        **parts,
    )
    note(
        f"An ONNX file holds no pre-processing to compare with, so that of {facts.origin} is used "
        "on both sides. The `eval` command shows whether it is the right one."
    )
    if facts.task in _DETECTING and request.read(ConvertOptions).verify and not model.assumptions:
        _require_detections(model, request)
    return model


def _facts(file: ImageFile, request: Request) -> Facts:
    """The flags go before all else. With a task or a layout, they describe the model alone."""
    task, layout = request.read(TaskOptions).task, request.read(LayoutOptions).layout
    facts = Facts()
    if _ultralytics.describes(file.path):
        facts = _ultralytics.facts(file.model.network, file.path)
    elif _mmdeploy.describes(file.path):
        facts = _mmdeploy.facts(file.path)
    if task not in (None, facts.task):
        facts = Facts(task=task)
    if layout not in (None, facts.layout):
        steps = facts.preprocess or (LETTERBOX if layout.startswith("yolo") else {})
        facts = Facts(
            task=facts.task or "detection", layout=layout, preprocess=steps, labels=facts.labels
        )
    if facts.task is None:
        raise RequestError(
            f"{file.path} does not say what it does.",
            "Give --task, such as detection or classification.",
        )
    if (facts.task in _DETECTING) != bool(facts.layout):
        outputs = ", ".join(map(str, output_specs(file.model.network)))
        if facts.layout:
            raise RequestError(f"--layout does not apply to {facts.task}.", "Leave it out.")
        raise RequestError(
            f"{file.path} does not say how its outputs are laid out. They are {outputs}.",
            "Give --layout. `--help inputs` lists the layouts.",
        )
    if facts.task == "rotated-detection" and facts.layout != "yolov8":
        raise RequestError("Rotated boxes are read only in the layout yolov8.", AS_IT_IS)
    return replace(facts, labels=facts.labels or request.read(SourceOptions).class_names())


def _input_of(
    file: ImageFile, facts: Facts, options: TaskOptions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The pre-processing, and the sizes that the file takes."""
    rule = {**_UNSTATED, **facts.preprocess, **({"color_order": "grey"} if file.grey else {})}
    size, stated = file.fixed_size, options.stated.get("size")
    if size and stated not in (None, size):
        raise RequestError(
            f"{file.path} takes images of {size[0]}x{size[1]}, and not {stated[0]}x{stated[1]}.",
            "Leave the size out. It is the height, and then the width.",
        )
    if size:
        return rule | {"size": size, "varying": None}, {"size_rule": SizeRule(fixed=True)}
    if not (size := stated or rule.get("size")):
        raise RequestError(
            f"{file.path} takes images of any size, and does not say which it was trained at.",
            "Give that, as in --preprocess size=640x640.",
        )
    varying, stride = rule.get("varying") or {}, facts.stride
    multiple = varying.get("multiple", 1 if varying or any(n % stride for n in size) else stride)
    return rule, {"size_rule": SizeRule(smallest=min(stride, *size), multiple=multiple)}


def _photos(options: TaskOptions, preprocess: Mapping[str, Any]) -> list[Any]:
    """As the file takes them. Any task prepares images alike."""
    description = TaskOptions(preprocess=options.preprocess).describe(Classifier, preprocess, {})
    adapter = find_record(Task, "classification").adapter(description.as_json(), (), Request())
    return [adapter.network_feed(adapter.prepare(each))[INPUT] for each in adapter.examples()]


def _are_probabilities(file: ImageFile, seen: Sequence[Tensors]) -> bool:
    values = np.concatenate([each for outputs in seen for each in outputs.values()])
    if values.shape[1] == 1:  # so few logits can lie between 0 and 1 by chance
        makers = {name: node for node in file.model.network.graph.node for name in node.output}
        node = makers.get(file.model.outputs[0])
        while node and node.op_type in _RESHAPING:
            node = makers.get(node.input[0])
        if node and node.op_type in _LINEAR:
            return False
    return bool(values.min() >= 0 and values.max() <= 1)


def _renaming(names: Sequence[str]) -> Callable[..., Any]:
    def rename(*arguments: Any) -> Mapping[str, Any]:
        return dict(zip(names, arguments[-2].values(), strict=True))

    return rename


def _misfit(file: ImageFile, facts: Facts, wanted: str) -> RequestError:
    outputs = ", ".join(map(str, output_specs(file.model.network)))
    return RequestError(
        f"The outputs of {file.path} do not fit {facts.origin}. That asks for {wanted}. "
        f"The file gives {outputs}.",
        f"Convert the checkpoint that it came from, or give the right --layout. {AS_IT_IS}",
    )


def _assumptions(facts: Facts, options: TaskOptions) -> tuple[Assumption, ...]:
    if _UNSTATED.keys() <= {*facts.preprocess, *options.stated}:
        return ()
    fix = "State it for pixels from 0 to 255, as in --preprocess mean=0 std=255."
    guess = _UNSTATED | options.stated
    value = f"mean {guess['mean']}, std {guess['std']}"
    return (Assumption(setting="normalisation", value=value, fix=fix),)


def _require_detections(model: Model, request: Request) -> None:
    """Both sides share the description, so only the user's images can show that it is wrong."""
    adapter = find_record(Task, model.task).adapter(model.description, model.labels, Request())
    paths = adapter.user_inputs(request, ())
    least = request.read(SelectionOptions).score_threshold
    least, best, count = _SURE_SCORE if least is None else least, 0.0, 0
    for _, image in islice(readable(adapter.read, paths), _MOST_TRIED):
        rows = model.reference.run(adapter.network_feed(adapter.prepare(image)))
        best, count = max(best, float(rows["row_scores"].max())), count + 1
        if best > least:
            return
    if count:
        raise GraphportError(
            f"Described like this, the model finds nothing in {count} of your images. Its best "
            f"score is {best:.3f}.",
            "Check mean, std and color_order in --preprocess, and --layout. If such scores are "
            "usual for this model, give a lower --score-threshold.",
        )
