"""Greedy and soft NMS from plain operators, with no shape that depends on the data.

Of the K best candidates, each marks the worse ones that it overlaps. Starting with all of them
kept, a round keeps those that no kept one marks. After n rounds the first n are settled as greedy
NMS settles them, so the rounds end, mostly after a few, and at its result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.graphs import GraphEditor
from graphport_onnx import Selection, Voting
from graphport_vision._detection.boxes import columns, probiou, shared_area
from graphport_vision._detection.decode import DROPPED
from graphport_vision._graph_ops import GraphOps, Symbol

_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Ranking:
    """Each image's best pairs of box and class, best first. Each tensor is [B, K]."""

    scores: Symbol
    #: Whether the score is over the threshold.
    entering: ir.Value
    images: ir.Value
    labels: ir.Value
    rows: ir.Value

    def boxes(self, every: Symbol) -> Symbol:
        return every.op("GatherND", stack_columns(every.editor, self.images, self.rows))

    def picks(self, order: ir.Value) -> ir.Value:
        """(image, class, row) [B, M, 3] of the pairs at those places."""
        editor, columns = self.scores.editor, (self.images, self.labels, self.rows)
        return stack_columns(
            editor, *(editor.op("GatherElements", c, order, axis=1) for c in columns)
        )


def ranking(scores: Symbol, threshold: ir.Value, count: int) -> Ranking:
    editor = scores.editor
    best, places = GraphOps(editor).best(scores, count, DROPPED)
    entering = editor.op("Greater", best.value, threshold)
    places = editor.op("Where", entering, places, 0)  # those of the padding lie outside
    classes = editor.length(scores.value, 2)
    rows = editor.op("Div", places, classes)
    labels = editor.op("Sub", places, editor.op("Mul", rows, classes))
    return Ranking(best, entering, image_numbers(editor, places), labels, rows)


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
    editor, best = scores.editor, ranking(scores, threshold, count)
    width = min(count, selection.max_detections)

    def overlaps() -> Symbol:
        """[B, K, K]: the IoU of the pairs that compete, and 0 for the others."""
        own = best.boxes(boxes)
        iou = _rotated_iou(own, selection) if rotated else iou_nodes(own, own, selection)
        if selection.across_classes:
            return iou
        return GraphOps(editor).where(_same_class(editor, best.labels), iou, 0)

    if selection.soft:
        ranked, order = _soft(best, overlaps(), selection, count, width)
    else:
        kept = _greedy(best, overlaps, selection, count)
        ranked, order = editor.multi_op(
            "TopK", 2, editor.op("Where", kept, best.scores.value, -1.0), [width], axis=1
        )
    allowed = editor.op("Less", np.arange(width, dtype=np.int64)[None], limit)
    return best.picks(order), editor.op("Where", allowed, ranked, -1.0)


def _greedy(
    best: Ranking, overlaps: Callable[[], Symbol], selection: Selection, count: int
) -> ir.Value:
    """Which pairs are kept, [B, K]."""
    editor, kept = best.scores.editor, best.entering
    # Ranks that were constants would have a compiler store K x K of them in its file.
    ranks = editor.op("Where", kept, np.arange(count, dtype=np.float32)[None], float(count))
    rank = Symbol(editor, editor.along("Unsqueeze", ranks, [2]))
    earlier = (rank < _across(rank)).value
    if selection.iou_threshold < 1:
        marks = (overlaps() > selection.iou_threshold).op("And", earlier)
        entering, marked = editor.cast(kept, "float32"), editor.cast(marks.value, "float32")
        if selection.fast:
            beaten = editor.along("ReduceMax", marked, [1], keepdims=0)
            kept = editor.op("Greater", entering, beaten)
        else:
            kept = _suppression_loop(editor, entering, marked, count)
    if selection.max_per_class:
        rivals = editor.cast(_same_class(editor, best.labels).op("And", earlier).value, "float32")
        ahead = editor.op(
            "MatMul", editor.along("Unsqueeze", editor.cast(kept, "float32"), [1]), rivals
        )
        room = editor.op(
            "Less", editor.op("Reshape", ahead, [0, -1]), float(selection.max_per_class)
        )
        kept = editor.op("And", kept, room)
    return kept


def voted_boxes(
    picked: Symbol, labels: ir.Value, boxes: Symbol, scores: Symbol, selection: Selection
) -> Symbol:
    """Boxes [B, M, 4] of those classes, moved by all ``boxes`` whose ``scores`` are above 0."""
    editor, ops, rule = boxes.editor, GraphOps(boxes.editor), selection.voting
    assert isinstance(rule, Voting)
    iou = iou_nodes(picked, boxes, selection)
    by_class = scores.op("Relu").op("Transpose", perm=[0, 2, 1])
    own = by_class.op("GatherND", stack_columns(editor, image_numbers(editor, labels), labels))
    near = ((iou - 1) * (iou - 1) / -rule.variance).op("Exp")
    votes = ops.where(iou > rule.least_overlap, near * own, 0)
    total = Symbol(editor, editor.along("ReduceSum", votes.value, [2], keepdims=1))
    return ops.where(total > 0, votes.op("MatMul", boxes.value) / total.op("Max", _TINY), picked)


def image_numbers(editor: GraphEditor, like: ir.Value) -> ir.Value:
    """[B, K], with each image's place in the batch."""
    images = editor.op("Range", 0, editor.op("Gather", editor.op("Shape", like), 0), 1)
    return editor.op("Expand", editor.op("Reshape", images, [-1, 1]), editor.op("Shape", like))


def stack_columns(editor: GraphEditor, *columns: ir.Value) -> ir.Value:
    return editor.op("Concat", *(editor.along("Unsqueeze", c, [2]) for c in columns), axis=2)


def _across(column: Symbol) -> Symbol:
    return column.op("Reshape", [0, 1, -1])


def iou_nodes(first: Symbol, second: Symbol, selection: Selection) -> Symbol:
    """IoU [B, M, N] of boxes [B, M, 4] and [B, N, 4]."""

    def sides(boxes: Symbol) -> list[Symbol]:
        x1, y1, x2, y2 = columns(GraphOps(boxes.editor), boxes, 4)
        if selection.extent_offset:
            x2, y2 = x2 + selection.extent_offset, y2 + selection.extent_offset
        return [x1, y1, x2, y2, (x2 - x1).op("Relu") * (y2 - y1).op("Relu")]

    down = sides(first)
    across = list(map(_across, down if second is first else sides(second)))
    width, height = (
        (down[n + 2].op("Min", across[n + 2].value) - down[n].op("Max", across[n].value)).op("Relu")
        for n in (0, 1)
    )
    return _iou(down[4], across[4], width * height)


def _rotated_iou(boxes: Symbol, selection: Selection) -> Symbol:
    ops = GraphOps(boxes.editor)
    down = columns(ops, boxes)
    across = list(map(_across, down))
    if selection.probiou:
        overlaps: Symbol = probiou(ops, down, across)
        return overlaps
    areas = down[2] * down[3]
    return _iou(areas, _across(areas), shared_area(ops, down, across))


def _iou(first: Symbol, second: Symbol, shared: Symbol) -> Symbol:
    return shared / (first + second - shared).op("Max", _TINY)


def _same_class(editor: GraphEditor, labels: ir.Value) -> Symbol:
    label = Symbol(editor, editor.along("Unsqueeze", labels, [2]))
    return label.op("Equal", _across(label).value)


class _Body:
    """The nodes of a loop's body, which may read the values around it."""

    def __init__(self, name: str) -> None:
        self._name, self._tape = name, ir.tape.Tape()
        self._number = self.value("number", ir.DataType.INT64, [])
        self.going = self.value("going", ir.DataType.BOOL, [])

    def value(self, name: str, dtype: ir.DataType, shape: list[Any]) -> ir.Value:
        name = f"nms/{self._name}/{name}"
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))

    def op(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"nms/{self._name}/{operator}_{len(self._tape.nodes)}"
        output = ir.Value(name=f"{name}_0")
        return self._tape.op(operator, inputs, attributes, name=name, output=output)

    def graph(self, state: ir.Value, going: ir.Value, after: ir.Value, *more: ir.Value) -> ir.Graph:
        for output, like in ((going, self.going), (after, state)):
            output.type, output.shape = like.type, like.shape
        inputs, outputs = [self._number, self.going, state], [going, after, *more]
        return ir.Graph(inputs, outputs, nodes=self._tape.nodes, name=f"nms_{self._name}")


def _soft(
    best: Ranking, iou: Symbol, selection: Selection, count: int, width: int
) -> tuple[ir.Value, ir.Value]:
    """The scores [B, M] at which the pairs are taken, one in each round, and their places."""
    editor, ops, rule = iou.editor, GraphOps(iou.editor), selection.soft
    assert rule
    if rule.method == "gaussian":
        factors = (iou * iou / -rule.sigma).op("Exp")
    else:
        factors = ops.where(iou < selection.iou_threshold, 1, iou * -1 + 1)
    start = editor.op("Where", best.entering, best.scores.value, 0.0)
    start, zero = editor.along("Unsqueeze", start, [1]), editor.constant(0.0)
    places = editor.constant(np.arange(count, dtype=np.int64)[None, None])
    images = editor.along("Unsqueeze", editor.slice(best.images, 1, 0, 1), [2])

    body = _Body("pick")
    op, state = body.op, body.value("scores", ir.DataType.FLOAT, [None, 1, count])
    place = op("ArgMax", state, axis=2)
    score = op("GatherElements", state, place, axis=2)
    lowered = op("Mul", state, op("GatherND", factors.value, op("Concat", images, place, axis=2)))
    after = op("Where", op("Equal", places, place), zero, lowered)
    for output, dtype in ((score, ir.DataType.FLOAT), (place, ir.DataType.INT64)):
        output.type, output.shape = ir.TensorType(dtype), ir.Shape([None, 1, 1])
    graph = body.graph(state, op("Identity", body.going), after, score, place)
    _, *taken = editor.multi_op("Loop", 3, width, np.array(True), start, body=graph)
    scores, order = (
        editor.op("Transpose", editor.op("Reshape", each, [width, -1])) for each in taken
    )
    return editor.op("Where", editor.op("Greater", scores, rule.least_score), scores, -1.0), order


def _suppression_loop(
    editor: GraphEditor, entering: ir.Value, marks: ir.Value, count: int
) -> ir.Value:
    """Which candidates are kept in the end, [B, K], from 1 for each that enters."""
    start = editor.along("Unsqueeze", entering, [1])
    half = editor.constant(0.5)
    body = _Body("round")
    op, state = body.op, body.value("kept", ir.DataType.FLOAT, [None, 1, count])
    free = op("Cast", op("Less", op("MatMul", state, marks), half), to=int(ir.DataType.FLOAT))
    kept = op("Mul", free, start)
    changed = op("Greater", op("ReduceMax", op("Abs", op("Sub", kept, state)), keepdims=0), half)
    settled = editor.op("Loop", count, np.array(True), start, body=body.graph(state, changed, kept))
    return editor.op("Greater", editor.op("Reshape", settled, [0, -1]), half)
