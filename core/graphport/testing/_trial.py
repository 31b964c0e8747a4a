"""Putting one graph through a backend, and holding it to all that the core relies on."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
import onnx

from graphport._errors import UnavailableError
from graphport.graphs import all_nodes, input_specs, output_specs
from graphport.plugin._data import Capabilities, Tensors
from graphport.plugin._options import Request
from graphport.plugin._records import Artifact, Backend, Runner
from graphport.testing._cases import OPSET, GraphCase

#: As shares of a tensor's peak. The second is for a compiler that has no FP32.
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def run_case(backend: Backend, case: GraphCase, request: Request) -> None:
    """Raises ``SkipTest`` for what the backend declines, or cannot do on this machine."""
    state = backend.availability(request)
    _require(state.detail or (state.can_compile and state.can_run), "availability gives no reason")
    if not state.can_compile:
        raise SkipTest(state.detail)
    capabilities = backend.capabilities_for(request)
    graph = case.graph(min(filter(None, (capabilities.usual_opset, capabilities.max_opset, OPSET))))
    precision = _precision(case, graph, capabilities)
    with tempfile.TemporaryDirectory(prefix="graphport-") as name:
        artifact = _built(backend, request, case, graph, precision, Path(name))
        if not state.can_run:
            raise SkipTest(f"compiled, and not run: {state.detail}")
        try:
            with closing(backend.open(artifact, request)) as runner:
                _check_runs(runner, case, graph, _TOLERANCES[precision])
        except UnavailableError as error:
            raise SkipTest(f"compiled, and not run: {error.cause}") from error


def _precision(case: GraphCase, graph: onnx.ModelProto, capabilities: Capabilities) -> str:
    if lacking := {n.op_type for n in all_nodes(graph)} & capabilities.unsupported_operators:
        raise SkipTest(f"it declares that it lacks {', '.join(sorted(lacking))}")
    if case.axes and not capabilities.dynamic_shapes:
        raise SkipTest("it declares that it takes fixed shapes only")
    if case.postprocessing and not capabilities.postprocessing:
        raise SkipTest("it declares that it takes the network alone")
    for precision in _TOLERANCES:
        if precision in capabilities.precisions:
            return precision
    raise SkipTest("it offers neither fp32 nor fp16")


def _built(
    backend: Backend,
    request: Request,
    case: GraphCase,
    graph: onnx.ModelProto,
    precision: str,
    scratch: Path,
) -> Artifact:
    """Compiled in one place and opened in another, as every bundle is."""

    def artifact_in(folder: Path) -> Artifact:
        return Artifact(folder / "net.onnx", folder / backend.name, precision, case.axes)

    first, moved = artifact_in(scratch / "first place"), artifact_in(scratch / "second place")
    first.folder.mkdir(parents=True)
    first.model.write_bytes(written := graph.SerializeToString())
    built = backend.compile(first, request) if backend.compile else None
    _require(first.model.read_bytes() == written, "compile has changed the ONNX file")
    strays = {each.name for each in first.model.parent.iterdir()} - {"net.onnx", backend.name}
    _require(not strays, f"compile has written outside artifact.folder: {sorted(strays)}")
    shutil.move(first.model.parent, moved.model.parent)
    return replace(moved, built=json.loads(json.dumps(dict(built or {}))))


def _feeds(case: GraphCase, graph: onnx.ModelProto) -> Iterator[dict[str, Any]]:
    traced = {name: axis.traced for name, axis in case.axes.items()}
    varied = [traced | {name: other} for name, axis in case.axes.items() for other in axis.others]
    random = np.random.default_rng(1)
    for lengths in (traced, *varied, traced, traced):
        yield {
            spec.name: random.integers(0, 256, spec.shape_at(lengths), np.uint8)
            if spec.dtype == "uint8"
            else random.standard_normal(spec.shape_at(lengths), np.float32)
            for spec in input_specs(graph)
        }


def _check_runs(runner: Runner, case: GraphCase, graph: onnx.ModelProto, limit: float) -> None:
    """All runs come first, so that an output that a later call overwrites is found."""
    runs = []
    for turn, feeds in enumerate(_feeds(case, graph)):
        # The second call has its inputs in another order, and not contiguous.
        given = {name: array.copy("F" if turn == 1 else "C") for name, array in feeds.items()}
        outputs = runner.run(dict(reversed(given.items())) if turn == 1 else given)
        unchanged = all(np.array_equal(feeds[name], given[name]) for name in feeds)
        _require(unchanged, "run has changed its inputs")
        runs.append((feeds, outputs, {name: np.array(each) for name, each in outputs.items()}))
    for turn, (feeds, outputs, at_first) in enumerate(runs):
        how = ", with its inputs in reverse order and not contiguous" * (turn == 1)
        answers = case.answer(*feeds.values(), **case.arrays())
        _compare(graph, answers, at_first, limit, f"call {turn + 1}{how}")
        kept = all(np.array_equal(outputs[name], at_first[name]) for name in outputs)
        _require(kept, "a later call has overwritten the outputs of an earlier one")


def _compare(
    graph: onnx.ModelProto, answers: Any, outputs: Tensors, limit: float, call: str
) -> None:
    specs = output_specs(graph)
    names = sorted(spec.name for spec in specs)
    _require(sorted(outputs) == names, f"the outputs are {sorted(outputs)}, not {names} ({call})")
    for spec, answer in zip(specs, answers, strict=True):
        array = outputs[spec.name]
        found, wanted = f"{array.dtype} {list(array.shape)}", f"{spec.dtype} {list(answer.shape)}"
        _require(found == wanted, f"{spec.name} is {found}, not {wanted} ({call})")
        gap = np.abs(array - answer).max() / max(np.abs(answer).max(), 1e-6)
        _require(gap <= limit, f"{spec.name} is off by {gap:.1e} of its peak ({call})")
