"""For each of mmdeploy's sets of outputs: how it is made of a task's own, and how it is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport.plugin import Tensors, TensorSpec

_Specs = Mapping[str, TensorSpec]
Output = tuple[ir.Value, TensorSpec]


@dataclass(frozen=True)
class Part:
    """One output. ``make`` gets the specs of the graph's own tensors, the input's too."""

    make: Callable[[GraphEditor, _Specs], Output]
    read: Callable[[Any], Tensors]


def output(
    name: str, value: ir.Value, dtype: str, shape: Sequence[int | str], meaning: str
) -> Output:
    return value, TensorSpec(name=name, dtype=dtype, shape=tuple(shape), meaning=meaning)


def _renamed(own: str, name: str, meaning: str = "") -> Part:
    def make(editor: GraphEditor, specs: _Specs) -> Output:
        value = editor[own] if own == name else editor.op("Identity", editor[own])
        return output(name, value, "float32", specs[own].shape, meaning or specs[own].meaning)

    return Part(make, lambda array: {own: array})


def _at_input_size(own: str, name: str, meaning: str) -> Part:
    """The host takes these logits at any size, so they are read as they are."""

    def make(editor: GraphEditor, specs: _Specs) -> Output:
        leading = editor.slice(editor.op("Shape", editor[own]), 0, 0, 2)
        sides = editor.slice(editor.op("Shape", editor["images"]), 0, 2, 4)
        unused = np.zeros(0, np.float32) if editor.opset < 13 else None  # optional from 13
        shape = editor.op("Concat", leading, sides, axis=0)
        value = editor.op("Resize", editor[own], unused, unused, shape, mode="linear")
        return output(
            name, value, "float32", specs[own].shape[:2] + specs["images"].shape[2:], meaning
        )

    return Part(make, lambda array: {own: array})


def _with_scores(own: str, scores: str, name: str, meaning: str) -> Part:
    def make(editor: GraphEditor, specs: _Specs) -> Output:
        *leading, width = specs[own].shape
        column = editor.along("Unsqueeze", editor[scores], [len(leading)])
        value = editor.op("Concat", editor[own], column, axis=len(leading))
        return output(name, value, "float32", (*leading, int(width) + 1), meaning)

    return Part(make, lambda array: {own: array[..., :-1], scores: array[..., -1]})


def _make_labels(editor: GraphEditor, specs: _Specs) -> Output:
    labels, meaning = editor.cast(editor["labels"], "int64"), "the class, from 0; -1 in spare rows"
    return output("labels", labels, "int64", specs["labels"].shape, meaning)


def _read_labels(labels: Any) -> Tensors:
    count = (labels >= 0).sum(axis=1, keepdims=True, dtype=np.int32)
    return {"labels": labels.astype(np.int32), "num_dets": count}


def _read_people(dets: Any) -> Tensors:
    return {**_DETS.read(dets), **_read_labels((dets[..., 4] > 0) - 1)}


def _make_mask(editor: GraphEditor, specs: _Specs) -> Output:
    batch, *sides = specs["mask"].shape
    mask = editor.cast(editor.along("Unsqueeze", editor["mask"], [1]), "int64")
    return output("output", mask, "int64", (batch, 1, *sides), "each pixel's class, from 0")


_BEST_FIRST = "in the input's pixels, and the score; best first, spare rows are 0"
_DETS = _with_scores("boxes", "scores", "dets", f"x1, y1, x2, y2 {_BEST_FIRST}")
_LABELS = Part(_make_labels, _read_labels)
_MASKS = _renamed("masks", "masks")
_SCORES = _renamed("scores", "output", "a score for each class")
#: By the name that ``kind_of_outputs`` gives, and by the form of the graph.
LAYOUTS: dict[tuple[str, str], tuple[Part, ...]] = {
    ("boxes", "final"): (_DETS, _LABELS),
    ("masks", "final"): (_DETS, _LABELS, _MASKS),
    ("stuff", "final"): (
        _DETS,
        _LABELS,
        _MASKS,
        _at_input_size("stuff_logits", "semseg", "logits of each kind of stuff, and last of none"),
    ),
    ("rotation", "final"): (
        _with_scores("boxes", "scores", "dets", f"x, y, width, height, radians {_BEST_FIRST}"),
        _LABELS,
    ),
    ("people", "final"): (
        Part(_DETS.make, _read_people),
        _with_scores("keypoints", "keypoint_scores", "keypoints", "x, y, and the visibility"),
    ),
    ("queries", "raw"): (
        _renamed("query_logits", "cls_logits", "logits of each class, and last of no object"),
        _at_input_size("query_masks", "mask_logits", "logits of each query's mask"),
    ),
    ("classes", "final"): (_SCORES,),
    ("pixels", "final"): (Part(_make_mask, lambda mask: {"mask": mask[:, 0].astype(np.int32)}),),
    ("pixels", "decoded"): (_SCORES,),
    ("heatmaps", "raw"): (_renamed("heatmaps", "output", "a map for each keypoint"),),
    ("simcc", "raw"): (_renamed("simcc_x", "simcc_x"), _renamed("simcc_y", "simcc_y")),
    ("simcc", "final"): (_renamed("keypoints", "kpts"), _renamed("keypoint_scores", "scores")),
    ("outlining", "raw"): (_renamed("text_map", "output"),),
    ("characters", "raw"): (_renamed("character_scores", "output", "each character's chance"),),
    ("scale", "raw"): (_renamed("upscaled", "output", "the image, normalised as the input is"),),
}


def kind_of_outputs(description: Mapping[str, Any]) -> str:
    """The kind of model, as ``LAYOUTS`` names it. A contract is read with the description alone."""
    if decoding := description.get("decoding"):
        marks = {
            "stuff": "least_stuff" in description,
            "people": "skeleton" in description,
            "rotation": decoding["rotation"],
            "masks": decoding["masks"],
        }
        return next((kind for kind, has_it in marks.items() if has_it), "boxes")
    if codec := description.get("codec"):
        return "simcc" if codec["kind"] == "simcc" else "heatmaps"
    keys = {"things": "queries", "align_corners": "pixels"}
    keys |= {key: key for key in ("outlining", "characters", "scale")}
    return next((kind for key, kind in keys.items() if key in description), "classes")
