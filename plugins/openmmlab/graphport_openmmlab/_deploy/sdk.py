"""``--dump-info``: the three JSON files that describe a model to mmdeploy's SDK.

They hold the verified pre-processing as the SDK's transforms, and for each task the component
with which the SDK reads the outputs.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import PureWindowsPath
from typing import Any

from graphport import Bundle
from graphport.plugin import RequestError, note
from graphport_openmmlab._deploy.config import DeployConfig
from graphport_openmmlab._deploy.request import look_up
from graphport_vision import Detector, Preprocess
from graphport_vision.pose import TopDownPose, Warp
from graphport_vision.text import LineWidth, Outlining, TextDetector, TextRecogniser

FILES = ("deploy.json", "pipeline.json", "detail.json")
#: The release of mmdeploy whose form the files have.
_VERSION = "1.3.1"
_DISTRIBUTIONS = {"mmseg": "mmsegmentation", "mmcls": "mmpretrain"}


def require_reader(config: DeployConfig) -> None:
    if config.backend == "rknn":
        raise RequestError("--dump-info is not available for RKNN.", _ADVICE)
    if config.task not in _READERS:
        raise _inexpressible(f"reading the results of {config.task}")


def write_info(
    bundle: Bundle,
    config: DeployConfig,
    model_config: Mapping[str, Any],
    sources: Mapping[str, str],
) -> None:
    """Write the files beside the model. They describe what was verified, not what was asked."""
    manifest = bundle.manifest
    name = str(look_up(model_config, "model", "type")).rpartition(".")[2].lower()
    batched = not (manifest.batch and manifest.batch.fixed)
    net, weights = _backend_files(bundle)
    model = {
        "name": name,
        "net": net,
        "weights": weights,
        "backend": config.backend,
        "precision": manifest.precision.upper(),
        "batch_size": 1,
        "dynamic_shape": batched,
    }
    reader = _READERS[config.task]
    deploy = {"version": _VERSION, "task": reader.task, "models": [model], "customs": []}

    steps = transforms(manifest.description)
    component, settings = reader.describe(_Export(bundle, model_config, steps))
    # The SDK looks the outputs up under their stock names.
    stock = ("simcc_x", "simcc_y") if component == "SimCCLabelDecode" else config.stock_outputs
    renamed = {name: own for own, name in zip(config.outputs, stock, strict=False) if own != name}
    if config.cut and config.task == "detection":
        renamed = {}
        note("pipeline.json ends with ResizeBBox, which cannot read the maps of this partition.")
    fed = {"is_batched": batched, "input_map": {"img": config.input}, "output_map": renamed}
    reading = {"component": component, "params": settings}
    read = ["prep_output", "infer_output"] if reader.sees_image else ["infer_output"]
    tasks = [
        _sdk_task("Transform", "Preprocess", ["img"], "prep_output") | {"transforms": steps},
        _sdk_task("Net", name, ["prep_output"], "infer_output") | fed,
        _sdk_task(reader.module, "postprocess", read, "post_output") | reading,
    ]
    pipeline = {"pipeline": {"input": ["img"], "output": ["post_output"], "tasks": tasks}}

    contents = (deploy, pipeline, _detail(config, sources))
    for file, values in zip(FILES, contents, strict=True):
        text = json.dumps(values, indent=4, default=str)
        bundle.file(file).write_text(text + "\n", encoding="utf-8")


def _sdk_task(module: str, name: str, inputs: list[str], output: str) -> dict[str, Any]:
    return {"type": "Task", "module": module, "name": name, "input": inputs, "output": [output]}


def _backend_files(bundle: Bundle) -> tuple[str, str]:
    """The file that the backend runs, and that of its weights if it has a second one."""
    manifest = bundle.manifest
    names = dict.fromkeys(
        name.partition("/")[0] for name in manifest.files
    )  # a package is a folder
    namesakes = [name for name in names if name.rpartition(".")[0] == bundle.model.stem]
    compiled = [] if manifest.backends[0].prepared_only else namesakes
    own = [name for name in compiled if name != manifest.model] or [manifest.model]
    own.sort(key=lambda name: (name.endswith(".bin"), bundle.file(name).stat().st_size))
    return own[0], own[-1] if len(own) > 1 else ""


def _detail(config: DeployConfig, sources: Mapping[str, str]) -> dict[str, Any]:
    codebase, samples = config.codebase, config.calibration_file
    try:
        version = metadata.version(_DISTRIBUTIONS.get(codebase.type, codebase.type))
    except metadata.PackageNotFoundError:
        version = "unknown"
    return {
        "version": _VERSION,
        "codebase": {"task": codebase.task, "codebase": codebase.type, "version": version}
        | dict(sources),
        "codebase_config": codebase.model_dump(exclude_unset=True),
        "onnx_config": config.onnx.model_dump(exclude_unset=True),
        "backend_config": _without_folders(
            config.backend_sections.get("backend_config", {"type": config.backend})
        ),
        "calib_config": {"create_calib": True, "calib_file": samples} if samples else {},
    }


def _without_folders(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _without_folders(each, str(name)) for name, each in value.items()}
    names_a_file = isinstance(value, str) and key.endswith("file")
    return PureWindowsPath(value).name if names_a_file else value  # which knows both separators


Step = dict[str, Any]
_META_KEYS = ["ori_shape", "img_shape", "pad_shape", "scale_factor", "pad_param", "img_norm_cfg"]
_META_KEYS += ["center", "scale", "valid_ratio"]
_ADVICE = "Leave --dump-info out. The manifest describes the work before and after the model."


def _inexpressible(what: str, instead: str = "") -> RequestError:
    return RequestError(f"mmdeploy's SDK has no step for {what}.", f"{instead}\n{_ADVICE}".strip())


def transforms(description: Mapping[str, Any]) -> list[Step]:
    rule = Preprocess.model_validate(description["preprocess"])
    load: Step = {"type": "LoadImageFromFile"}
    if rule.channels == 1:
        load["color_type"] = "grayscale"
    normalise = {
        "type": "Normalize",
        "mean": rule.mean[: rule.channels],
        "std": rule.std[: rule.channels],
        "to_rgb": rule.color_order == "RGB",
    }
    resize, pad = _of_task(description, rule)
    # The SDK pads with one number: a grey, or else a value that is already normalised.
    normalised = {
        round((value - mean) / std, 4)
        for value, mean, std in zip(rule.pad_value, rule.mean, rule.std, strict=True)
    }
    if pad is None:
        steps = [*resize, normalise]
    elif len(set(rule.pad_value)) == 1 and not rule.pad_value[0] % 1:
        steps = [*resize, pad | {"pad_val": rule.pad_value[0]}, normalise]
    elif len(normalised) == 1 and pad["type"] == "Pad":
        steps = [*resize, normalise, pad | {"pad_val": normalised.pop()}]
    else:
        raise _inexpressible(f"padding in the colour {rule.pad_value}")
    collect = {"type": "Collect", "keys": ["img"], "meta_keys": _META_KEYS}
    return [load, *steps, {"type": "DefaultFormatBundle"}, collect]


def _of_task(description: Mapping[str, Any], rule: Preprocess) -> tuple[list[Step], Step | None]:
    """The steps that resize and crop, and the one that pads."""
    height, width = rule.size
    if "scale" in description:  # an upscaler takes the image as it is
        return [], None
    if "warp" in description:
        warp, size = Warp.model_validate(description["warp"]), {"image_size": [width, height]}
        box = {"type": "TopDownGetBboxCenterScale", "padding": warp.padding, **size}
        return [box, {"type": "TopDownAffine", "use_udp": warp.align_corners, **size}], None
    if description.get("line_width"):
        line = LineWidth.model_validate(description["line_width"])
        least, most = _widths(description["size"]) or (width, width)
        if line.padded or least < most:
            step = {"type": "RescaleToHeight", "height": height, "width_divisor": line.multiple}
            step["max_width"] = min(line.most or most, most)
            step["min_width"] = line.least if line.padded else max(line.least, least)
            return [step], {"type": "Pad", "size": [width, height]} if line.padded else None
    if "characters" in description and rule.resize == "stretch":
        # The readers of text need the valid_ratio that only this step gives.
        widths = {"min_width": width, "max_width": width}
        return [{"type": "RescaleToHeight", "height": height, **widths}], None
    return _geometry(rule)


def _widths(size: str | None) -> tuple[int, int] | None:
    """The narrowest and the widest input of a size such as 32x32..32x96."""
    if size is None or size == "dynamic":
        return (1, 2**31 - 1) if size else None
    ends = [int(end.rpartition("x")[2]) for end in size.split("..")]
    return ends[0], ends[-1]


def _geometry(rule: Preprocess) -> tuple[list[Step], Step | None]:
    """Resize and Pad have the width first, and the other steps the height."""
    height, width = rule.size
    goal_height, goal_width = (math.floor(side / rule.crop_fraction) for side in rule.size)
    centred = rule.placement != "top-left"
    crop = {"type": "CenterCrop", "crop_size": [height, width]}

    def resize(*size: int, keep_ratio: bool = False) -> Step:
        step = {"type": "Resize", "size": size, "keep_ratio": keep_ratio}
        return step | {"interpolation": rule.interpolation}

    if varying := rule.varying:
        if centred or varying.least_padding:
            raise _inexpressible("padding around an image of varying size")
        steps = [resize(*varying.limits, keep_ratio=True)] if varying.limits else []
        pad = {"type": "Pad", "size_divisor": varying.multiple}
        return steps, pad if varying.multiple > 1 else None
    if rule.resize == "stretch":
        return [resize(goal_width, goal_height), *([crop] if rule.crop_fraction < 1 else [])], None
    if rule.resize == "cover" and height == width:
        return [resize(goal_width, -1), crop], None
    if not rule.resize.startswith("fit"):
        raise _inexpressible(f"the resize rule {rule.resize!r} at {height}x{width}")
    if centred:
        letterbox = {"type": "LetterResize", "scale": [height, width]}
        return [], letterbox | {"allow_scale_up": rule.enlarges}
    if height != width:  # its Resize limits the longer and the shorter side, whichever they are
        raise _inexpressible(
            f"fitting an image of any shape into the corner of {height}x{width}",
            "Give --stretch, a square input_shape, or dynamic_axes.",
        )
    return [resize(width, height, keep_ratio=True)], {"type": "Pad", "size": [width, height]}


#: OpenCV's limit on channels. The SDK resizes all of an image's masks as one matrix.
_MOST_MASKS = 512
_Reading = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class _Export:
    bundle: Bundle
    model_config: Mapping[str, Any]
    steps: Sequence[Step]

    @property
    def description(self) -> Mapping[str, Any]:
        return self.bundle.manifest.description

    def has_step(self, *kinds: str) -> bool:
        return any(step["type"] in kinds for step in self.steps)


@dataclass(frozen=True)
class _Reader:
    #: The SDK's class, and its module.
    task: str
    module: str
    describe: Callable[[_Export], _Reading]
    #: Whether the component takes what the pre-processing knows of the image.
    sees_image: bool = True


def _boxes(export: _Export) -> _Reading:
    detector = Detector.model_validate(export.description)
    rule, masks = detector.selection, detector.decoding.masks
    settings = {"score_thr": rule.score_threshold, "max_per_img": rule.max_detections}
    if masks is None:
        return "ResizeBBox", settings
    _require_uncentred(export, "masks")
    settings["mask_thr_binary"] = masks.threshold
    if masks.kind == "box":
        return "ResizeInstanceMask", settings | {"rcnn": {}, "is_resize_mask": True}
    if rule.max_detections > _MOST_MASKS:
        raise _inexpressible(f"more than {_MOST_MASKS} masks", "Lower the model's max_per_img.")
    return "ResizeInstanceMask", settings


def _rotated_boxes(export: _Export) -> _Reading:
    _require_uncentred(export, "rotated boxes")
    detector = Detector.within(export.description)
    if detector.preprocess.resize == "stretch":
        raise _inexpressible("turning the boxes of a stretched image", "Give a square input_shape.")
    return "ResizeRBBox", {"score_thr": detector.selection.score_threshold}


def _require_uncentred(export: _Export, what: str) -> None:
    if export.has_step("LetterResize"):
        raise _inexpressible(f"taking {what} out of a letterbox")


def _classes(export: _Export) -> _Reading:
    topk = look_up(export.model_config, "model", "head", "topk") or 1
    classes = export.bundle.manifest.outputs[0].shape[1]
    best = topk if isinstance(topk, int) else max(topk)
    return "LinearClsHead", {"num_classes": classes, "topk": best}


def _pixels(export: _Export) -> _Reading:
    if export.has_step("Pad", "LetterResize"):
        raise _inexpressible(
            "cutting the padding off a mask", "Give a fixed input_shape, and --stretch."
        )
    classes, final = len(export.bundle.manifest.labels), export.description["outputs"] == "final"
    return "ResizeMask", {"num_classes": classes, "with_argmax": final}


def _keypoints(export: _Export) -> _Reading:
    pose = TopDownPose.model_validate(export.description)
    codec, settings = pose.codec, {"flip_test": False, "input_size": pose.preprocess.size[::-1]}
    if codec.kind == "simcc":
        finished = pose.outputs == "final"
        ratio = {"simcc_split_ratio": 1 / codec.cell[0], "export_postprocess": finished}
        return "SimCCLabelDecode", settings | ratio
    refinement = {"dark": "unbiased", "megvii": "megvii"}.get(codec.kind, "default")
    return "TopdownHeatmapSimpleHeadDecode", settings | {
        "post_process": refinement,
        "modulate_kernel": codec.blur,
        "use_udp": codec.kind == "udp",
        "target_type": "GaussianHeatmap",
    }


def _text_regions(export: _Export) -> _Reading:
    rule = TextDetector.model_validate(export.description).outlining
    if not isinstance(rule, Outlining) or rule.shape != "quad":
        raise _inexpressible("outlining text as this model does; it has DBNet's rectangles")
    return "DBHead", {
        "mask_thr": rule.threshold,
        "min_text_score": rule.least_score,
        # The SDK drops a region of just this width too.
        "min_text_width": math.ceil(rule.least_side) - 1,
        "unclip_ratio": rule.growth,
        "max_candidate": rule.most_contours,
    }


def _text(export: _Export) -> _Reading:
    """The SDK puts its end, its padding and its unknown character last, in that order."""
    model = TextRecogniser.model_validate(export.description)
    written = ["" if n in model.skipped else each for n, each in enumerate(model.characters)]
    ends = model.end is not None
    count = model.end if model.end is not None else min(model.skipped, default=len(written))
    special = list(range(count + ends, len(written)))
    padded = bool(special) and special[0] in model.skipped
    unknown = [written[n] for n in special[padded:]]
    if len(unknown) > 1:
        raise _inexpressible("this dictionary's special characters")
    return "CTCConvertor" if model.merges_repeats else "AttnConvertor", {
        "dict_list": written[:count],
        "with_end": ends,
        "with_padding": padded,
        "with_unknown": bool(unknown),
        "unknown_token": next(iter(unknown), None),
    }


def _picture(export: _Export) -> _Reading:
    rule = Preprocess.model_validate(export.description["preprocess"])
    if (rule.color_order, set(rule.mean), set(rule.std)) != ("RGB", {0}, {255}):
        raise _inexpressible("an image that is not RGB from 0 to 1")
    return "TensorToImg", {}


_READERS = {
    "detection": _Reader("Detector", "mmdet", _boxes),
    "rotated-detection": _Reader("RotatedDetector", "mmrotate", _rotated_boxes),
    "classification": _Reader("Classifier", "mmcls", _classes, sees_image=False),
    "segmentation": _Reader("Segmentor", "mmseg", _pixels),
    "pose": _Reader("PoseDetector", "mmpose", _keypoints),
    "text-detection": _Reader("TextDetector", "mmocr", _text_regions),
    "text-recognition": _Reader("TextRecognizer", "mmocr", _text),
    "super-resolution": _Reader("Restorer", "mmedit", _picture, sees_image=False),
}
