"""Sliding windows, one after another in a loop.

The network runs all windows as one batch, which every backend and reducer can take. The part that
works on windows lies between two Compress nodes that keep every row. They hide the number of
windows from constant folding, so that this part can still be given fewer.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion
from graphport_vision._names import INPUT
from graphport_vision._segmentation.description import Segmenter, Windows


def keep_in_one_batch(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    editor = GraphEditor(graph, "windows")
    if not (marks := _marks(graph, editor)):
        return graph
    for marked, source in marks:
        ir.convenience.replace_all_uses_with(marked, source)
    return editor.finish()


def run_in_a_loop(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    editor = GraphEditor(graph, "windows")
    rule = Segmenter.model_validate(conversion.plan.description).windows
    # The emulation of FP16's rounding does not look into loops.
    half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.graph.initializer)
    if half or not (rule and (marks := _marks(graph, editor))):
        return keep_in_one_batch(graph, conversion)
    (window, windows), (_, logits) = marks
    op, (spec,) = editor.op, output_specs(graph)
    batch, height, width = (editor.length(editor[INPUT], axis) for axis in (0, 2, 3))
    starts, cells, overlaps = _layout(editor, rule, height, width)
    count = editor.length(starts, 0)
    first_windows = op("Mul", _range(editor, batch), count)
    # A row for each pixel, with the classes of all images. Runtimes move whole rows quickly.
    columns = op("Mul", batch, [spec.shape[1]])
    zeros = op("ConstantOfShape", op("Concat", op("Mul", height, width), columns, axis=0))

    number = _typed(ir.Value(name="windows/number"), ir.DataType.INT64, [])
    going = _typed(ir.Value(name="windows/going"), ir.DataType.BOOL, [])
    sums = _typed(ir.Value(name="windows/sums"), ir.DataType.FLOAT, [None, None])
    picked = op("Gather", windows, op("Add", first_windows, number))
    ir.convenience.replace_all_uses_with(window, picked)
    pixels = op("Add", cells, op("Gather", starts, number))
    rows = op("Transpose", op("Reshape", logits, [-1, rule.size[0] * rule.size[1]]), perm=[1, 0])
    added = op("Add", op("Gather", sums, pixels), op("Div", rows, op("Gather", overlaps, pixels)))
    after = op("ScatterND", sums, editor.along("Unsqueeze", pixels, [1]), added)
    outputs = [
        _typed(op("Identity", going), ir.DataType.BOOL, []),
        _typed(after, ir.DataType.FLOAT, [None, None]),
    ]
    body = _as_body([number, going, sums], outputs, editor[INPUT])

    means = op("Loop", _scalar(editor, count), np.array(True), zeros, body=body)
    shape = op("Concat", batch, [spec.shape[1]], height, width, axis=0)
    editor.set_outputs([(op("Reshape", op("Transpose", means, perm=[1, 0]), shape), spec)])
    return editor.finish()


def _marks(graph: onnx.ModelProto, editor: GraphEditor) -> list[tuple[ir.Value, ir.Value]]:
    """The output and the input of the two marks, if the network has them."""
    nodes = [node for node in graph.graph.node if node.op_type == "Compress"]
    ends = (nodes[0], nodes[-1]) if len(nodes) > 1 else ()
    return [(editor[node.output[0]], editor[node.input[0]]) for node in ends]


def _layout(
    editor: GraphEditor, rule: Windows, height: ir.Value, width: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """With pixels numbered row by row: each window's first, the first window's, and for each pixel
    how many windows it is in, as a column."""
    op, starts, overlaps = editor.op, [], []

    def column(line: ir.Value) -> ir.Value:
        return op("Reshape", line, [-1, 1])

    def numbers(rows: ir.Value, columns: ir.Value) -> ir.Value:
        return op("Reshape", op("Add", op("Mul", column(rows), width), columns), [-1])

    for length, size, stride in zip((height, width), rule.size, rule.stride, strict=True):
        last = op("Sub", length, size)
        even = op("Mul", _range(editor, op("Div", op("Add", last, 2 * stride - 1), stride)), stride)
        starts.append(op("Where", op("Less", even, last), even, last))
        within = op("Sub", column(_range(editor, length)), starts[-1])
        inside = op("And", op("Greater", within, -1), op("Less", within, size))
        overlaps.append(editor.along("ReduceSum", editor.cast(inside, "float32"), [1], keepdims=0))
    cells = numbers(*(editor.constant(np.arange(size, dtype=np.int64)) for size in rule.size))
    return numbers(*starts), cells, column(op("Mul", column(overlaps[0]), overlaps[1]))


def _range(editor: GraphEditor, length: ir.Value) -> ir.Value:
    return editor.op("Range", 0, _scalar(editor, length), 1)


def _scalar(editor: GraphEditor, length: ir.Value) -> ir.Value:
    return editor.along("Squeeze", length, [0])


def _typed(value: ir.Value, dtype: ir.DataType, shape: list[Any]) -> ir.Value:
    value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
    return value


def _as_body(inputs: list[ir.Value], outputs: list[ir.Value], images: ir.Value) -> ir.Graph:
    """Moves the nodes between ``inputs`` and ``outputs`` out of their graph.

    The weights and their own nodes go with them, or runtimes would choose slower kernels. Matrices
    are as quick outside, and ONNX Runtime holds three copies of each weight that is inside.
    """
    graph = images.graph
    assert isinstance(graph, ir.Graph)
    graph.sort()
    varying, of_images = _following(inputs), _following([images])
    moved = {value.producer() for value in outputs}
    for node in reversed(graph):
        readers = {reader for value in node.outputs for reader in value.consumers()}
        if readers & moved and (node in varying or (node not in of_images and readers <= moved)):
            moved.add(node)
    nodes = [node for node in graph if node in moved]
    graph.remove(varying | set(nodes))
    for node in varying - moved:  # these merged the batch
        for place in range(len(node.inputs)):
            node.replace_input_with(place, None)
    own = [
        name
        for name, value in graph.initializers.items()
        if moved >= {*value.consumers()}
        and any(reader.op_type not in ("Gemm", "MatMul") for reader in value.consumers())
    ]
    weights = [graph.initializers.pop(name) for name in own]
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, name="window")


def _following(values: Iterable[ir.Value]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    for value in pending:
        for node in set(value.consumers()) - found:
            found.add(node)
            pending += node.outputs
    return found
