"""A conformance suite for backends. It needs no download, no framework and no other plugin."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import SkipTest

import numpy as np
import onnx.parser
from onnx.reference import ReferenceEvaluator

from graphport._api.backends import Artifact, Backend, Runner, Target
from graphport._api.data import Capabilities
from graphport._bundle.manifest import Axis, Check, Tensors
from graphport._discovery import load_plugins
from graphport._options import Extent, Request
from graphport._support.atomic import scratch_folder
from graphport._support.messages import RequestError, UnavailableError, brief
from graphport.graphs import all_nodes, input_specs, output_specs

__all__ = ["BackendSuite", "check_backend"]
_OPSET = 17
#: As shares of a tensor's peak. The second is for a compiler that has no FP32.
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
_SIDE = Axis(extent=Extent(8, 32), traced=16, others=(9, 32))
_AXES = {
    "batch": Axis(extent=Extent(1, 4), traced=2, others=(1, 4)),
    "height": _SIDE,
    "width": _SIDE,
}
_TEXTS = Path(__file__).with_name("graphs.txt").read_text(encoding="utf-8").split("\n\n")
#: The text of each graph, by name.
_CASES = {re.findall(r"(?m)^(?:host_)?(\w+) \(", t)[0].replace("_", "-"): t for t in _TEXTS}


class BackendSuite:
    """Derive a ``Test...`` class from it, and pytest runs a test for each graph.

    What the backend's capabilities decline, or what cannot run here, is skipped with the reason.
    """

    #: The name of an installed backend, or a record.
    backend: ClassVar[str | Backend]
    #: Its options, as ``graphport.convert`` takes them.
    options: ClassVar[Mapping[str, Any]] = {}

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "graph" in metafunc.fixturenames:
            metafunc.parametrize("graph", list(_CASES))

    def test_conformance(self, graph: str) -> None:
        _run_case(graph, *_bound(self.backend, self.options))


def check_backend(backend: str | Backend, **options: Any) -> list[Check]:
    """Run the suite on ``backend``, with its ``options``, and give a check for each graph."""
    record, request = _bound(backend, options)
    checks = []
    for case in _CASES:
        outcome = {"status": "passed", "detail": "as ONNX's reference implementation computes it"}
        try:
            _run_case(case, record, request)
        except SkipTest as reason:
            outcome = {"status": "not run", "detail": str(reason)}
        except Exception as error:
            outcome = {"status": "failed", "detail": brief(error)}
        checks.append(Check.model_validate({"name": case, "backend": record.name, **outcome}))
    return checks


def _bound(backend: str | Backend, options: Mapping[str, Any]) -> tuple[Backend, Request]:
    if isinstance(backend, Backend):
        return backend, Request(options)
    registry = load_plugins()
    return registry.get(Backend, backend), registry.request("convert", options)


def _run_case(case: str, backend: Backend, request: Request) -> None:
    """Raises ``SkipTest`` for what the backend declines, or cannot do on this machine."""
    state = backend.availability(request)
    _require(state.detail or (state.can_compile and state.can_run), "availability gives no reason")
    if not state.can_compile:
        raise SkipTest(state.detail)
    if backend.framework:
        raise SkipTest(f"it compiles {backend.framework} networks, and these are ONNX graphs")
    able = backend.capabilities_for(request)
    graph = _graph(case, min(filter(None, (able.usual_opset, able.max_opset, _OPSET))))
    axes = {d: _AXES[d] for spec in input_specs(graph) for d in spec.shape if isinstance(d, str)}
    precision = _precision(graph, bool(axes), able)
    with scratch_folder() as scratch:
        # Compiled in one place and opened in another, as every bundle is.
        first, second = scratch / "first place", scratch / "second place"
        first.mkdir()
        artifact = Artifact(first / "net.onnx", first / backend.name, precision, axes)
        artifact.model.write_bytes(written := graph.SerializeToString())
        try:
            target = Target(backend, request, artifact).compile()
        except RequestError as error:
            raise SkipTest(f"it refuses the graph: {error.cause}") from error
        _require(artifact.model.read_bytes() == written, "compile has changed the ONNX file")
        strays = {each.name for each in first.iterdir()} - {"net.onnx", backend.name}
        _require(not strays, f"compile has written outside artifact.folder: {sorted(strays)}")
        first.rename(second)
        built = json.loads(json.dumps(dict(target.artifact.built)))
        moved = Artifact(second / "net.onnx", second / backend.name, precision, axes, built)
        if not state.can_run:
            raise SkipTest(f"compiled, and not run: {state.detail}")
        try:
            with closing(replace(target, artifact=moved).open()) as runner:
                _check_runs(runner, graph, axes, able.tolerance or _TOLERANCES[precision])
        except UnavailableError as error:
            raise SkipTest(f"compiled, and not run: {error.cause}") from error


def _graph(case: str, opset: int) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]>\n{_CASES[case]}')
    graph, random = model.graph, np.random.default_rng(0)
    for value, spec in zip(list(graph.input), input_specs(model), strict=True):
        if spec.name.startswith("weight"):
            noise = random.standard_normal(spec.shape_at({}), np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(noise, spec.name))
            graph.input.remove(value)
    for number, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{number}"
    return model


def _precision(graph: onnx.ModelProto, dynamic: bool, capabilities: Capabilities) -> str:
    if lacking := {n.op_type for n in all_nodes(graph)} & capabilities.unsupported_operators:
        raise SkipTest(f"it declares that it lacks {', '.join(sorted(lacking))}")
    if dynamic and not capabilities.dynamic_shapes:
        raise SkipTest("it declares that it takes fixed shapes only")
    if graph.graph.name.startswith("host") and not capabilities.postprocessing:
        raise SkipTest("it declares that it takes the network alone")
    for precision in _TOLERANCES:
        if precision in capabilities.precisions:
            return precision
    raise SkipTest("it offers neither fp32 nor fp16")


def _feeds(graph: onnx.ModelProto, axes: Mapping[str, Axis]) -> Iterator[dict[str, Any]]:
    traced = {name: axis.traced for name, axis in axes.items()}
    varied = [traced | {name: other} for name, axis in axes.items() for other in axis.others]
    random = np.random.default_rng(1)
    for lengths in (traced, *varied, traced, traced):
        yield {
            spec.name: random.integers(0, 256, spec.shape_at(lengths), np.uint8)
            if spec.dtype == "uint8"
            else random.standard_normal(spec.shape_at(lengths), np.float32)
            for spec in input_specs(graph)
        }


def _check_runs(
    runner: Runner, graph: onnx.ModelProto, axes: dict[str, Axis], limit: float
) -> None:
    """All runs come first, so that an output that a later call overwrites is found."""
    runs = []
    for turn, feeds in enumerate(_feeds(graph, axes)):
        # The second call has its inputs in another order, and not contiguous.
        given = {name: array.copy("F" if turn == 1 else "C") for name, array in feeds.items()}
        outputs = runner.run(dict(reversed(given.items())) if turn == 1 else given)
        unchanged = all(np.array_equal(feeds[name], given[name]) for name in feeds)
        _require(unchanged, "run has changed its inputs")
        runs.append((feeds, outputs, {name: np.array(each) for name, each in outputs.items()}))
    for turn, (feeds, outputs, at_first) in enumerate(runs):
        how = ", with its inputs in reverse order and not contiguous" * (turn == 1)
        _compare(graph, feeds, at_first, limit, f"call {turn + 1}{how}")
        kept = all(np.array_equal(outputs[name], at_first[name]) for name in outputs)
        _require(kept, "a later call has overwritten the outputs of an earlier one")


def _compare(graph: onnx.ModelProto, feeds: Any, outputs: Tensors, limit: float, call: str) -> None:
    specs = output_specs(graph)
    names = sorted(spec.name for spec in specs)
    _require(sorted(outputs) == names, f"the outputs are {sorted(outputs)}, not {names} ({call})")
    answers: Any = ReferenceEvaluator(graph).run(None, feeds)
    for spec, answer in zip(specs, answers, strict=True):
        array = outputs[spec.name]
        found, wanted = f"{array.dtype} {list(array.shape)}", f"{spec.dtype} {list(answer.shape)}"
        _require(found == wanted, f"{spec.name} is {found}, not {wanted} ({call})")
        gap = np.abs(array - answer).max() / max(np.abs(answer).max(), 1e-6)
        _require(gap <= limit, f"{spec.name} is off by {gap:.1e} of its largest value ({call})")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
