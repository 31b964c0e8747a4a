"""Simplification with onnxsim."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.graphs import (
    all_nodes,
    declare,
    input_specs,
    is_large,
    opset_of,
    outline,
    output_specs,
)
from graphport.plugin import Conversion, Plan, Tensors, note
from graphport_onnx._options import SimplifyOptions
from graphport_onnx._outlines import is_complete, put_weights_back
from graphport_onnx._runtime import SourceRunner, import_runtime, reads
from graphport_onnx.examples import example_feeds

_CHOOSING = {"NonMaxSuppression", "NonZero", "TopK"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
#: With constants for their other inputs, these can be fused into a layer's weights.
_AFFINE = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
#: A share of an output's peak that no rounding error reaches.
_GROSS = 0.01
#: These write operators that only ONNX Runtime has.
_NOT_STANDARD = ("fuse_attention", "fuse_gqa")


class _TorchBlocker:
    """An import hook that refuses torch to the thread that made it, and to no other."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("torch is not needed to simplify", name=name)


def import_onnxsim() -> Any:
    import_runtime()  # onnxsim would start it with telemetry on
    # Its bridge to PPQ imports torch if it can, which takes seconds and is of no use here.
    # The list is replaced and not edited, since another thread may be going through it.
    blocker = _TorchBlocker()
    sys.meta_path = [blocker, *sys.meta_path]
    try:
        with suppress(ImportError):  # a release that needs torch gets it below
            import_module("onnxsim")
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]
    return import_module("onnxsim")


@contextmanager
def _quietly() -> Iterator[None]:
    """Takes from standard error the line that onnxsim prints for each node that it cannot fold."""
    with tempfile.TemporaryFile() as printed:
        sys.stderr.flush()
        kept = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            printed.seek(0)
            os.write(2, b"".join(line for line in printed if b"WARNING: failed to run" not in line))


def _outputs_match(graph: onnx.ModelProto, other: onnx.ModelProto, feeds: Tensors) -> bool:
    """Whether the other graph runs, and gives about the same. Verification looks more closely."""
    actual = None
    with suppress(Exception):
        actual = _run(other, feeds)
    # After a choice, such as NMS, rounding alone can move whole rows.
    if actual and any(node.op_type in _CHOOSING for node in all_nodes(graph)):
        return True
    try:
        expected = _run(graph, feeds)
    except Exception:  # nothing to judge by, and no fault of onnxsim's
        return True
    return actual is not None and all(_close(expected[name], actual[name]) for name in expected)


def _run(graph: onnx.ModelProto, feeds: Tensors) -> Tensors:
    return SourceRunner(graph)({spec.name: feeds[spec.name] for spec in input_specs(graph)})


def _feeds(light: onnx.ModelProto, graph: onnx.ModelProto, plan: Plan) -> Tensors:
    """With the weights that are inputs of ``light``. A runtime is quick to load it without them."""
    shortest = {name: min(axis.others) for name, axis in plan.axes.items() if axis.others}
    shortest |= {name: axis.traced for name, axis in plan.short_axes.items()}
    names = {spec.name for spec in input_specs(light)}
    weights = (tensor for tensor in graph.graph.initializer if tensor.name in names)
    arrays = {tensor.name: np.array(ir.from_proto(tensor).numpy()) for tensor in weights}
    return {**example_feeds(plan, shortest), **arrays}


def _close(expected: Any, actual: Any) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return bool(expected.shape == actual.shape)
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=_GROSS * peak + 1e-6, equal_nan=True)


def _foldable(graph: onnx.GraphProto) -> set[str]:
    """The weights whose values onnxsim may need. The others would only make it slow."""
    weights = {tensor.name for tensor in graph.initializer}
    constants, affine = {"", *weights}, set()
    for node in graph.node:
        if constants.issuperset(reads(node)):
            constants.update(node.output)
        elif node.op_type in _AFFINE and constants.intersection(node.input):
            affine.update([*node.input, *node.output])
    needed: set[str] = set()
    for node in graph.node:
        ends = (*node.input[:1], *node.output)
        if node.op_type not in _LAYERS or any(n in affine or n in constants for n in ends):
            needed.update(reads(node))
    return needed & weights


def simplify(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    # With no reference, nothing would show a fault of onnxsim's.
    if not conversion.request.read(SimplifyOptions).simplify or conversion.model.reference is None:
        return graph
    if (bundle := conversion.model.bundle) and bundle.manifest.changed_by("pass", "simplify"):
        stored = conversion.model.network
        if (input_specs(stored), opset_of(stored)) == (input_specs(graph), opset_of(graph)):
            return graph  # nothing has been narrowed since
    light = outline(graph, () if is_large(graph) else _foldable(graph.graph))
    if not is_complete(light):
        return graph
    onnxsim = import_onnxsim()
    specs = (*input_specs(graph), *output_specs(graph))
    # No shapes are passed, since onnxsim would write them into the graph.
    for folding in (True, False):
        try:
            with _quietly():
                simplified: onnx.ModelProto = onnxsim.simplify(
                    light, skip_constant_folding=not folding, skipped_optimizers=[*_NOT_STANDARD]
                )[0]
        except MemoryError:
            raise
        except Exception:
            continue
        declare(simplified, specs)  # shape inference renames the varying axes of outputs
        if _outputs_match(light, simplified, _feeds(light, graph, conversion.plan)):
            put_weights_back(simplified.graph, graph.graph)
            if not folding:
                note("onnxsim's constant folding breaks this network, and is left out.")
            return simplified
    note("onnxsim breaks this network, and is left out.")
    return graph
