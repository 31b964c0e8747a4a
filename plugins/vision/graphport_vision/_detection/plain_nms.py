"""Greedy NMS from plain operators, with no shape that depends on the data.

Of the K best candidates, each marks the worse ones that it overlaps. Starting with all of them
kept, a round keeps those that no kept one marks. After n rounds the first n are settled as greedy
NMS settles them, so the rounds end, mostly after a few, and at its result.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport_vision._detection.admit import DROPPED
from graphport_vision._detection.description import Selection
from graphport_vision._detection.rotation import columns, shared_area
from graphport_vision._graph_ops import GraphOps, Symbol


def plain_nms(
    boxes: Symbol,
    scores: Symbol,
    threshold: ir.Value,
    limit: ir.Value,
    count: int,
    selection: Selection,
    *,
    rotated: bool = False,
) -> tuple[ir.Value, ir.Value]:
    """Each image's survivors as (image, class, row) [B, M, 3], and their scores; -1 for none.

    ``count`` candidates enter. M is that, or ``max_detections`` if it is less.
    """
    editor = scores.editor
    best, places = GraphOps(editor).best(scores, count, DROPPED)
    entering = editor.op("Greater", best.value, threshold)
    places = editor.op("Where", entering, places, 0)  # those of the padding lie outside
    classes = editor.length(scores.value, 2)
    rows = editor.op("Div", places, classes)
    labels = editor.op("Sub", places, editor.op("Mul", rows, classes))
    images = image_numbers(editor, places)

    # Ranks that were constants would have a compiler store K x K of them in its file.
    ranks = editor.op("Where", entering, np.arange(count, dtype=np.float32)[None], float(count))
    kept = entering
    if selection.iou_threshold < 1:
        best_boxes = boxes.op("GatherND", side_by_side(editor, images, rows))
        areas = _rotated_areas(best_boxes) if rotated else _areas(best_boxes, selection)
        marks = _marks(*areas, labels, ranks, selection)
        kept = _settle(editor, editor.cast(entering, "float32"), marks, count)
    width = min(count, selection.max_detections)
    ranked, order = editor.multi_op(
        "TopK", 2, editor.op("Where", kept, best.value, -1.0), [width], axis=1
    )
    allowed = editor.op("Less", np.arange(width, dtype=np.int64)[None], limit)
    columns = (editor.op("GatherElements", c, order, axis=1) for c in (images, labels, rows))
    return side_by_side(editor, *columns), editor.op("Where", allowed, ranked, -1.0)


def image_numbers(editor: GraphEditor, like: ir.Value) -> ir.Value:
    """[B, K], with each image's place in the batch."""
    images = editor.op("Range", 0, editor.op("Gather", editor.op("Shape", like), 0), 1)
    return editor.op("Expand", editor.op("Reshape", images, [-1, 1]), editor.op("Shape", like))


def side_by_side(editor: GraphEditor, *columns: ir.Value) -> ir.Value:
    return editor.op("Concat", *(editor.along("Unsqueeze", c, [2]) for c in columns), axis=2)


def _across(column: Symbol) -> Symbol:
    return column.op("Reshape", [0, 1, -1])


def _areas(boxes: Symbol, selection: Selection) -> tuple[Symbol, Symbol]:
    """Of each box [B, K, 1], and what each shares with each [B, K, K]."""
    x1, y1, x2, y2 = columns(GraphOps(boxes.editor), boxes, 4)
    if selection.extent_offset:
        x2, y2 = x2 + selection.extent_offset, y2 + selection.extent_offset

    def shared_length(low: Symbol, high: Symbol) -> Symbol:
        return (high.op("Min", _across(high).value) - low.op("Max", _across(low).value)).op("Relu")

    areas = (x2 - x1).op("Relu") * (y2 - y1).op("Relu")
    return areas, shared_length(x1, x2) * shared_length(y1, y2)


def _rotated_areas(boxes: Symbol) -> tuple[Symbol, Symbol]:
    ops = GraphOps(boxes.editor)
    down = columns(ops, boxes)
    return down[2] * down[3], shared_area(ops, down, list(map(_across, down)))


def _marks(
    areas: Symbol, shared: Symbol, labels: ir.Value, ranks: ir.Value, selection: Selection
) -> ir.Value:
    """[B, K, K]: 1 where the row's box, if it is kept, suppresses the column's."""
    editor = areas.editor
    union = (areas + _across(areas) - shared).op("Max", float(np.finfo(np.float32).tiny))
    label, rank = (Symbol(editor, editor.along("Unsqueeze", each, [2])) for each in (labels, ranks))
    rivals = label.op("Equal", _across(label).value).op("And", (rank < _across(rank)).value)
    overlapping = shared / union > selection.iou_threshold
    return editor.cast(overlapping.op("And", rivals.value).value, "float32")


def _settle(editor: GraphEditor, entering: ir.Value, marks: ir.Value, count: int) -> ir.Value:
    """Which candidates are kept in the end, [B, K], from 1 for each that enters."""
    start = editor.along("Unsqueeze", entering, [1])
    half = editor.constant(0.5)
    tape = ir.tape.Tape()

    def value(name: str, dtype: ir.DataType, shape: list[Any]) -> ir.Value:
        return ir.Value(name=f"nms/round/{name}", type=ir.TensorType(dtype), shape=ir.Shape(shape))

    def op(operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"nms/round/{operator}_{len(tape.nodes)}"
        return tape.op(operator, inputs, attributes, name=name, output=ir.Value(name=f"{name}_0"))

    state = value("kept", ir.DataType.FLOAT, [None, 1, count])
    free = op("Cast", op("Less", op("MatMul", state, marks), half), to=int(ir.DataType.FLOAT))
    kept = op("Mul", free, start)
    changed = op("Greater", op("ReduceMax", op("Abs", op("Sub", kept, state)), keepdims=0), half)
    inputs = [value("number", ir.DataType.INT64, []), value("going", ir.DataType.BOOL, []), state]
    for output, like in ((changed, inputs[1]), (kept, state)):
        output.type, output.shape = like.type, like.shape
    body = ir.Graph(inputs, [changed, kept], nodes=tape.nodes, name="nms_round")
    settled = editor.op("Loop", count, np.array(True), start, body=body)
    return editor.op("Greater", editor.op("Reshape", settled, [0, -1]), half)
