"""The metadata that ultralytics and the YOLOv5 repository write into their ONNX files."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

import onnx

from graphport.plugin import RequestError, brief
from graphport_layouts._facts import AS_IT_IS, LETTERBOX, Facts

_TASKS = {
    **dict.fromkeys(("detect", "segment", "pose"), "detection"),
    "obb": "rotated-detection",
    "classify": "classification",
}
_PIXELS = {"color_order": "RGB", "mean": (0, 0, 0), "std": (255, 255, 255)}
_CROP = {"resize": "cover", "library": "pillow", "placement": "center"}
_STRETCH = {"resize": "stretch", "library": "pillow"}
_SQUARE_CROP = {"resize": "crop-first", "placement": "center-down"}
#: Metadata comes last in a file. An entry is the key (field 1), and then the value (field 2).
_TAIL, _KEYS = 2**21, (b"\n\x05names\x12", b"\n\x06stride\x12")


def describes(path: Path) -> bool:
    """Without parsing the graph, since every ONNX source is asked."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL, 0))
        tail = file.read()
    return all(key in tail for key in _KEYS)


def facts(graph: onnx.ModelProto, path: Path) -> Facts:
    given = {entry.key: entry.value for entry in graph.metadata_props}
    try:
        return _facts(given, path)
    except (
        AttributeError,
        LookupError,
        RecursionError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise RequestError(
            f"The metadata of {path} cannot be read. {brief(error)}", AS_IT_IS
        ) from error


def _facts(given: dict[str, str], path: Path) -> Facts:
    def value(key: str, default: Any = None) -> Any:
        return ast.literal_eval(given[key]) if key in given else default

    task, names = given.get("task", "detect"), value("names")
    if task not in _TASKS:
        raise RequestError(f"{path} is a model for ultralytics' task {task!r}.", AS_IT_IS)
    layout, steps, has_nms = "yolov8", LETTERBOX, value("args", {}).get("nms")
    if "task" not in given:
        layout = "yolov5"
    elif re.search("rt-?detr", given.get("head", given.get("description", "")), re.IGNORECASE):
        layout, steps = "rt-detr", {"resize": "stretch"}
    elif value("end2end") or has_nms:
        layout = "yolov10"
    if layout == "yolov10" and task in ("segment", "pose", "obb"):
        raise RequestError(
            f"{path} gives finished detections for the task {task!r}. graphport reads those only "
            "for plain boxes.",
            f"Convert the checkpoint that it came from. {AS_IT_IS}",
        )
    size = {"size": tuple(value("imgsz"))} if "imgsz" in given else {}
    if task == "classify":
        steps = _CROP if len({*size.get("size", ())}) < 2 else _STRETCH
        # Its classifiers are trained with torchvision's transforms since 8.1.
        steps = _SQUARE_CROP if given.get("version", "").startswith("8.0.") else steps
    count, values = value("kpt_shape") if task == "pose" else (0, 0)
    return Facts(
        origin="its metadata",
        task=_TASKS[task],
        layout=None if task == "classify" else layout,
        preprocess={**_PIXELS, **steps, **size},
        labels=tuple(str(names[label]) for label in range(len(names))),
        keypoints=(int(count), int(values)),
        keypoint_names=tuple(next(iter(value("kpt_names", {}).values()), ())),
        masks=task == "segment",
        stride=max(int(value("stride")), Facts.stride),
        # Its NMS is written out once for each image, and further images get no detections.
        largest_batch=int(value("batch", 1)) if has_nms else None,
    )
