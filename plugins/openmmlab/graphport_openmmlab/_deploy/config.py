"""A deploy config as validated data. What cannot be honoured is refused here, by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from graphport.plugin import Backend, Request, RequestError, find_record

Name = Annotated[str, Field(min_length=1)]
#: For each task, the one pair of mmdeploy's marks that can be cut at.
_CUTS = {
    "detection": (("detector_forward:input",), ("yolo_head:input",)),
    "segmentation": (("segmentor_forward:output",), ("decode_head:input",)),
}


class _Section(BaseModel):
    """A ``Literal`` holds the only values that can be honoured."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


_SectionT = TypeVar("_SectionT", bound=_Section)


class Cut(_Section):
    """The model up to its head's decoding."""

    save_file: str
    start: tuple[str, ...]
    end: tuple[str, ...]
    output_names: tuple[Name, ...] = Field(min_length=1)


class _Partition(_Section):
    type: str = ""
    apply_marks: Literal[True]
    partition_cfg: tuple[Cut]


class _Calibration(_Section):
    create_calib: bool = False
    calib_file: str = "calib_file.h5"


def _take_cut(values: dict[str, Any], task: str) -> Cut | None:
    """A partition counts only with ``apply_marks``, which the 2021 form has at the top."""
    partition = values.pop("partition_config", None) or {}
    old_form = values.pop("apply_marks", False)
    if not old_form and isinstance(partition, dict) and not partition.get("apply_marks"):
        return None
    if not old_form and isinstance(partition, dict) and partition.get("partition_cfg"):
        (cut,) = validate(_Partition, partition, "partition_config").partition_cfg
        if (cut.start, cut.end) == _CUTS.get(task):
            return cut
    known = " and ".join(f"from {start[0]} to {end[0]}" for start, end in _CUTS.values())
    raise RequestError(
        f"The deploy config's partition ({'apply_marks' if old_form else 'partition_config'}) "
        "is not supported.",
        f"The supported partitions are: {known}. For any network without its decoding, use the "
        "main command's "
        "--outputs raw.",
    )


def _take_calibration_file(values: dict[str, Any]) -> str | None:
    """The name of the calibration file that the config asks for, in either form."""
    key = "calib_config" if "calib_config" in values else "calib_params"
    section = values.pop(key, None) or {}
    if isinstance(section, dict) and "create_calib" in values:
        section = {**section, "create_calib": values.pop("create_calib")}
    calibration = validate(_Calibration, section, key)
    if not calibration.create_calib:
        return None
    _require_plain_name(calibration.calib_file, (".h5", ".hdf5"), f"{key}.calib_file")
    return calibration.calib_file


def _require_plain_name(name: str, suffixes: tuple[str, ...], key: str) -> None:
    if not (re.fullmatch(r"\w[\w .+-]*", name) and name.endswith(suffixes)):
        raise RequestError(
            f"{key} cannot be {name!r}.",
            f"Give a plain file name that ends in {suffixes[0]}, "
            "and choose the folder with --work-dir.",
        )


def validate(kind: type[_SectionT], values: Mapping[str, Any], section: str) -> _SectionT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = first["loc"]
        depth = {"post_processing": 2, "partition_cfg": 3}.get(str(place[0]) if place else "", 1)
        key = ".".join(filter(None, [section, *map(str, place[:depth])]))
        if first["type"] == "extra_forbidden":
            raise RequestError(
                f"The deploy config's {key} is not supported.", "Check its spelling, or remove it."
            ) from error
        problem = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r}"
        raise RequestError(
            f"The deploy config's {key} {problem}.",
            f"{first['msg'].replace('Input should', 'It should')}.",
        ) from error


#: For each codebase: mmdeploy's names for its tasks, and ours.
_TASKS = {
    "mmdet": {"ObjectDetection": "detection"},
    "mmyolo": {"ObjectDetection": "detection"},
    "mmpretrain": {"Classification": "classification"},
    "mmcls": {"Classification": "classification"},
    "mmseg": {"Segmentation": "segmentation"},
    "mmpose": {"PoseDetection": "pose"},
    "mmocr": {"TextDetection": "text-detection", "TextRecognition": "text-recognition"},
    "mmagic": {"SuperResolution": "super-resolution"},
    "mmrotate": {"RotatedDetection": "rotated-detection"},
}
_Outputs = dict[str, tuple[int, ...]]
_ROWS, _MAPS = (0, 1), (0, 2, 3)
_BOXES: _Outputs = {"dets": _ROWS, "labels": _ROWS}
_MASKS: _Outputs = {**_BOXES, "masks": (0, 1, 2, 3)}
#: For each task: its sets of outputs, the usual one first, with the axes that a config may name.
_OUTPUTS: dict[str, tuple[_Outputs, ...]] = {
    "detection": (_BOXES, _MASKS),
    "rotated-detection": (_BOXES,),
    "panoptic-segmentation": (
        {"cls_logits": (0,), "mask_logits": _MAPS},
        {**_MASKS, "semseg": _MAPS},
    ),
    "one-stage-pose": ({"dets": _ROWS, "keypoints": _ROWS},),
    "pose": ({"output": (0,)}, {"simcc_x": (0,), "simcc_y": (0,)}),
    "classification": ({"output": (0,)},),
    "segmentation": ({"output": _MAPS},),
    "text-detection": ({"output": (0, 1, 2, 3)},),
    "text-instance-detection": (_MASKS,),
    "text-recognition": ({"output": (0, 1, 2)},),
    "super-resolution": ({"output": _MAPS},),
}
#: Other names at the top are the backend's, or the config's own variables.
_OPTIONAL_SECTIONS = ("calib_config", "partition_config", "post_processing", "use_efficientnms")
_INPUT_AXES = (0, 2, 3)
_Share = Annotated[float, Field(ge=0, le=1)]


class OnnxConfig(_Section):
    type: Literal["onnx"] = "onnx"
    export_params: Literal[True] = True
    # These three have no bearing on what the file computes.
    keep_initializers_as_inputs: bool = False
    verbose: bool = False
    strip_doc_string: bool = True
    opset_version: int = Field(11, ge=11)
    optimize: bool = True
    save_file: str = "end2end.onnx"
    input_names: tuple[Name] = ("input",)
    output_names: tuple[Name, ...] | None = None
    #: Width and height.
    input_shape: tuple[PositiveInt, PositiveInt] | None = None
    dynamic_axes: dict[str, dict[int, Name] | list[int]] | list[dict[int, Name]] | None = None


class PostProcessing(_Section):
    score_threshold: _Share | None = None
    iou_threshold: _Share | None = None
    keep_top_k: PositiveInt | None = None
    confidence_threshold: _Share | None = None
    max_output_boxes_per_class: PositiveInt | None = None
    #: -1 and 0 are no limit.
    pre_top_k: int | None = Field(None, ge=-1)
    #: mmdeploy's rewrites never read it.
    background_label_id: int = -1
    export_postprocess_mask: bool = False


class CodebaseConfig(_Section):
    type: str
    task: str | None = None
    model_type: Literal[
        "end2end", "panoptic_end2end", "ncnn_end2end", "rknn", "vacc_det", "vacc_seg"
    ] = "end2end"
    #: It holds rewrites for mmdeploy's tracing, which have no counterpart to import here.
    module: tuple[Literal["mmyolo.deploy"], ...] = ()
    with_argmax: bool = True
    export_postprocess: bool = False
    post_processing: PostProcessing = PostProcessing()


@dataclass(frozen=True)
class DeployConfig:
    onnx: OnnxConfig
    codebase: CodebaseConfig
    #: Our name for the task.
    task: str
    input: str
    outputs: tuple[str, ...]
    #: mmdeploy's usual names for them.
    stock_outputs: tuple[str, ...]
    #: The labels of each tensor's dynamic axes, by position.
    axes: Mapping[str, Mapping[int, str]]
    backend: str
    #: All that is not read here: the backend's sections, and the config's own variables.
    backend_sections: Mapping[str, Any]
    #: The partition. ``outputs`` are then its outputs.
    cut: Cut | None
    #: The file to write the calibration samples to, if the config asks for one.
    calibration_file: str | None

    @property
    def file(self) -> str:
        return (self.cut or self.onnx).save_file


def parse(values: Mapping[str, Any], command: str = "convert CHECKPOINT") -> DeployConfig:
    """Check the values of a deploy config, in the 2021 or the 1.x form.

    ``command`` converts the same model without one. Errors add the backend to it.
    """
    rest = {key: value for key, value in values.items() if not key.startswith("_")}
    described: dict[str, Any]
    if "pytorch2onnx" in rest:
        onnx_key, codebase_key = "pytorch2onnx", ""
        described = {key: rest.pop(key) for key in ("task", "post_processing") if key in rest}
        described["type"] = rest.pop("codebase", None)
        backend = rest.pop("backend", "onnxruntime")
    else:
        onnx_key, codebase_key = "onnx_config", "codebase_config"
        described = _take(rest, codebase_key)
        backend = _take(dict(rest), "backend_config").get("type")
    if backend == "coreml" and "ir_config" in rest:
        onnx_key = "ir_config"
        rest[onnx_key] = _as_onnx(_take(rest, onnx_key))
    exported = _take(rest, onnx_key)
    if not isinstance(backend, str):
        raise RequestError(
            "The deploy config names no backend.", "Set backend_config.type, such as 'onnxruntime'."
        )

    # First, since this explains every key that only that backend would read.
    record, instead = find_record(Backend, backend), f"{command} --backend {backend}"
    if record.read_config is None:
        cause = f"The {backend} backend does not read deploy configs."
        raise RequestError(cause, f"Convert the checkpoint itself: {instead}")
    _refuse_misspelt(rest)

    task = _task(described, exported)
    cut, able = _take_cut(rest, task), record.capabilities_for(Request())
    if "dets" in _OUTPUTS[task][0] and "TopK" in able.unsupported_operators and not cut:
        raise RequestError(
            f"The {backend} backend has no NMS, so it cannot give mmdeploy's detections.",
            f"This gives every box with its scores, for your program to select from: {instead}",
        )
    codebase = validate(CodebaseConfig, described, codebase_key)
    takes_argmax = task == "segmentation" and codebase.with_argmax and not cut
    if takes_argmax and "ArgMax" in able.unsupported_operators:
        raise RequestError(
            f"The {backend} backend has no ArgMax, so it cannot give mmdeploy's mask.",
            f"For each class's scores, set codebase_config.with_argmax to False, or use: {instead}",
        )
    onnx = validate(OnnxConfig, exported, onnx_key)
    _require_plain_name(onnx.save_file, (".onnx",), f"{onnx_key}.save_file")
    fitting = (each for each in _OUTPUTS[task] if len(each) == len(onnx.output_names or ()))
    outputs = next(fitting, _OUTPUTS[task][0])
    names = (*onnx.input_names, *(onnx.output_names or outputs))
    if not len(set(names)) == len(names) == 1 + len(outputs):
        raise RequestError(
            f"{onnx_key}.output_names cannot be {list(names[1:])}.",
            f"Give each of {list(outputs)} a name of its own, other than the input's.",
        )
    variable = dict(zip(names, (_INPUT_AXES, *outputs.values()), strict=True))
    axes = _axes(onnx, variable, f"{onnx_key}.dynamic_axes")
    if axes[names[0]] and not able.dynamic_shapes:
        raise RequestError(
            f"The {backend} backend takes fixed shapes only, and {onnx_key} has dynamic_axes.",
            f"Give a static config, or use: {instead}",
        )
    if (2 in axes[names[0]]) != (3 in axes[names[0]]) and task != "text-recognition":
        raise RequestError(
            f"{onnx_key}.dynamic_axes lets only one of the input's height and width vary.",
            "Name both, or neither.",
        )
    samples = _take_calibration_file(rest)
    if cut:
        _require_plain_name(cut.save_file, (".onnx",), "partition_config's save_file")
        names = (names[0], *cut.output_names)
        if len(set(names)) < len(names):
            raise RequestError(
                f"partition_config's output_names cannot be {list(names[1:])}.",
                "Give each a name of its own, other than the input's.",
            )
        axes = {names[0]: axes[names[0]]} | {name: {} for name in cut.output_names}
    return DeployConfig(
        onnx, codebase, task, names[0], names[1:], tuple(outputs), axes, backend, rest, cut, samples
    )


def _take(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.pop(key, None)
    if not isinstance(section, dict):
        raise RequestError(
            f"The deploy config has no dict {key}.",
            "Give the deploy config first and the model's config second. Only ONNX is exported.",
        )
    return section


def _as_onnx(section: dict[str, Any]) -> dict[str, Any]:
    """mmdeploy reaches Core ML through TorchScript. The verified graph is ONNX here."""
    if section.get("type") != "torchscript":
        return section
    name = re.sub(r"\.pt$", ".onnx", str(section.get("save_file", "end2end.pt")))
    return {**section, "type": "onnx", "save_file": name, "opset_version": 17}


def _refuse_misspelt(values: Mapping[str, Any]) -> None:
    absent = [section for section in _OPTIONAL_SECTIONS if section not in values]
    for name in values:
        if name not in _OPTIONAL_SECTIONS and (meant := get_close_matches(name, absent, 1, 0.92)):
            raise RequestError(
                f"The deploy config has {name}, which nothing reads. Is {meant[0]} meant?",
                "Correct it. If it is a variable of your own, start its name with _.",
            )


def _task(codebase: Mapping[str, Any], onnx: Mapping[str, Any]) -> str:
    name = str(codebase.get("type"))
    if name not in _TASKS:
        raise RequestError(
            f"The deploy config's codebase {name!r} is not supported.",
            f"The supported codebases are: {', '.join(_TASKS)}.",
        )
    if (asked := str(codebase.get("task", next(iter(_TASKS[name]))))) not in _TASKS[name]:
        raise RequestError(
            f"The deploy config's task {asked!r} is not supported for {name}.",
            f"Give {' or '.join(_TASKS[name])}.",
        )
    task, names = _TASKS[name][asked], onnx.get("output_names")
    outputs = names if isinstance(names, list | tuple) else ()  # validated later
    if task == "detection" and codebase.get("model_type") == "panoptic_end2end":
        return "panoptic-segmentation"
    if task == "pose" and ("post_processing" in codebase or "dets" in outputs):
        return "one-stage-pose"
    if task == "text-detection" and "masks" in outputs:
        return "text-instance-detection"
    return task


def _axes(
    onnx: OnnxConfig, variable: Mapping[str, tuple[int, ...]], key: str
) -> dict[str, dict[int, str]]:
    given = onnx.dynamic_axes or {}
    if len(given) > len(variable):
        raise RequestError(f"{key} has too many entries.", f"The file has {', '.join(variable)}.")
    axes: dict[str, dict[int, str]] = {name: {} for name in variable}
    for name, entry in (
        given.items() if isinstance(given, dict) else zip(variable, given, strict=False)
    ):
        if name not in variable:
            raise RequestError(f"{key} names {name!r}.", f"The file has {', '.join(variable)}.")
        if isinstance(entry, list):  # axes without labels get those that torch gives them
            entry = {axis: f"{name}_dynamic_axes_{n}" for n, axis in enumerate(entry, 1)}
        if not set(entry) <= set(variable[name]) or len(set(entry.values())) < len(entry):
            raise RequestError(
                f"{key} cannot give {name} the axes {entry}.",
                f"Its axes {list(variable[name])} may vary, each with a label of its own.",
            )
        axes[name] = entry
    return axes
