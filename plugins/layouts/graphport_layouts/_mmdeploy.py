"""The pipeline.json that mmdeploy writes beside a model, for its SDK."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from graphport.plugin import RequestError, brief, depends_on, read_json
from graphport_layouts._facts import AS_IT_IS, Facts

_TASKS = {
    "ResizeBBox": "detection",
    "LinearClsHead": "classification",
    "ResizeMask": "segmentation",
}
_NO_PIXELS = {
    *("LoadImageFromFile", "Collect", "DefaultFormatBundle", "ImageToTensor", "ToTensor"),
    *("PackDetInputs", "PackInputs", "PackSegInputs", "LoadAnnotations"),
}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def describes(path: Path) -> bool:
    """Whether the file beside it is about this model, and about a task that is read here."""
    pipeline, deploy = path.with_name("pipeline.json"), path.with_name("deploy.json")
    depends_on(pipeline)
    depends_on(deploy)
    with suppress(*_MALFORMED):
        if deploy.is_file() and Path(read_json(deploy)["models"][0]["net"]).stem != path.stem:
            return False
        last = read_json(pipeline)["pipeline"]["tasks"][-1] if pipeline.is_file() else {}
        # A mask of labels has no logits to resize or to compare.
        labelled = last["component"] == "ResizeMask" and last["params"].get("with_argmax", True)
        return last["component"] in _TASKS and not labelled
    return False


def facts(path: Path) -> Facts:
    file = path.with_name("pipeline.json")
    try:
        first, *_, last = read_json(file)["pipeline"]["tasks"]
        task, settings = _TASKS[last["component"]], last.get("params") or {}
        settings = settings.get("rcnn") or settings
        keys = {"score_thr": "score_threshold", "max_per_img": "max_detections"}
        return Facts(
            origin=str(file),
            task=task,
            layout="dets-labels" if task == "detection" else None,
            preprocess=_preprocess(first["transforms"], file),
            selection={new: settings[old] for old, new in keys.items() if old in settings},
            files=(file,),
        )
    except _MALFORMED as error:
        raise RequestError(f"{file} cannot be read. {brief(error)}", AS_IT_IS) from error


def _preprocess(steps: list[dict[str, Any]], file: Path) -> dict[str, Any]:
    rule: dict[str, Any] = {"color_order": "BGR", "mean": [0] * 3, "std": [1] * 3}
    # mmdeploy lists both the test pipeline's padding and that of the data preprocessor.
    normalised = False
    for step in steps:
        match step["type"]:
            case "Resize" | "ResizeEdge":
                rule |= _resize(step)
            case "CenterCrop":
                rule |= _crop(rule, _pair(step["crop_size"]))
            case "LetterResize" if not step.get("use_mini_pad"):
                rule |= {"size": _pair(step["scale"]), "resize": "fit", "placement": "center"}
                rule |= {"enlarges": step.get("allow_scale_up", True), "varying": None}
                rule["pad_value"] = _colour(step.get("pad_val", 0))
            case "Pad" if not step.get("pad_to_square"):
                rule |= _pad(rule, step, normalised)
            case "Normalize":
                normalised, rgb = True, step.get("to_rgb", True)
                rule |= {key: _colour(step[key]) for key in ("mean", "std")}
                rule["color_order"] = "RGB" if rgb else "BGR"
                if rgb and "pad_value" in rule:
                    rule["pad_value"] = rule["pad_value"][::-1]
            case other if other not in _NO_PIXELS or "gray" in step.get("color_type", ""):
                raise RequestError(
                    f"{file} has the step {step}, which graphport cannot reproduce.",
                    f"Move that file away, and describe the model with --task. {AS_IT_IS}",
                )
    return rule


def _pair(size: Any) -> tuple[int, int]:
    first, second = (size, size) if isinstance(size, int) else size
    return first, second


def _colour(value: Any) -> list[float]:
    value = value.get("img", 0) if isinstance(value, dict) else value
    return [float(each) for each in value] if isinstance(value, list) else [float(value)] * 3


def _resize(step: dict[str, Any]) -> dict[str, Any]:
    """Its size has the width first."""
    rule = {"interpolation": step.get("interpolation", "bilinear")}
    rule["library"] = "pillow" if step.get("backend") == "pillow" else "opencv"
    width, height = _pair(step.get("size") or step["scale"])
    if step["type"] == "ResizeEdge" or height == -1:
        return rule | {"resize": "cover", "size": (width, width)}
    if not step.get("keep_ratio"):
        return rule | {"resize": "stretch", "size": (height, width)}
    varying = {"limits": (max(width, height), min(width, height))}
    return rule | {"resize": "fit-half-up", "size": (height, width), "varying": varying}


def _crop(rule: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    fraction = size[0] / (rule["size"][0] + 0.5) if size != rule["size"] else 1
    return {"size": size, "crop_fraction": fraction, "placement": "center", "varying": None}


def _pad(rule: dict[str, Any], step: dict[str, Any], normalised: bool) -> dict[str, Any]:
    colour = _colour(step.get("pad_val", 0))
    if normalised:
        colour = [
            v * std + mean for v, std, mean in zip(colour, rule["std"], rule["mean"], strict=True)
        ]
    if step.get("size"):
        return {"size": _pair(step["size"])[::-1], "varying": None, "pad_value": colour}
    multiple = step.get("size_divisor") or 1
    if not rule.get("varying"):
        return {}
    size = [-(-side // multiple) * multiple for side in rule["size"]]
    return {"size": size, "varying": rule["varying"] | {"multiple": multiple}, "pad_value": colour}
