"""Going over a conversion's steps again, with the input that failed."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from graphport.graphs import input_specs
from graphport.pipeline import apply_step, export
from graphport.plugin import (
    Artifact,
    Build,
    ConversionJob,
    Failure,
    Graph,
    GraphportError,
    Pass,
    Postprocessor,
    Request,
    Target,
    Tensors,
    Work,
    note,
    stacked,
    stage,
)
from graphport_diagnostics._locate.layers import parting_layer
from graphport_diagnostics._locate.runs import (
    Run,
    inner_bytes,
    parting_node,
    run_graph,
    watch_graph,
)

#: The bytes are those of one run. Up to three runs are held at a time.
_MOST_SECONDS, _MOST_BYTES = 120, 2**31
_SMALLER = "Convert with a smaller --size or --batch to find it."
_ELSEWHERE = (
    "No step changes what the graph computes, so the difference is in the stage that this check "
    "is named for: the model's description does not say what the source does there."
)


@dataclass(frozen=True)
class _Step:
    label: str
    graph: onnx.ModelProto
    #: A postprocessor may give an output's name to another tensor.
    keeps_outputs: bool = True


def locate(work: Work, failure: Failure, cause: str) -> str:
    """A sentence for the error. It never hides that error behind one of its own."""
    # Told first, since the search takes long, and the system may end it for its memory.
    note(f"{cause} Searching for the place where the models diverge.", keep=False)
    try:
        with stage("locate", slow=True):
            found = _Search(work.job, work.build, failure).run()
    except GraphportError as error:
        return f"The place where the models diverge could not be found. {error.cause}"
    if not found:
        return _ELSEWHERE
    return f"The original and the converted model first diverge in {found}."


class _Search:
    def __init__(self, job: ConversionJob, build: Build, failure: Failure) -> None:
        self._job, self._graph, self._limit = job, build.graph, failure.limit
        adapter, interface = job.adapter, build.interface
        self._feeds = stacked(list(map(adapter.feed, failure.samples)), interface)
        self._raw_feeds = stacked(list(map(adapter.network_feed, failure.samples)), interface)
        plain = Artifact(build.model, job.workspace, axes=interface.axes)
        self._fallback = Target(job.registry.fallback_backend(), Request(), plain)
        self._suspect = failure.target
        self._deadline = time.monotonic() + _MOST_SECONDS

    def run(self) -> str | None:
        network = self._watch(self._graph.network.proto)
        return (
            self._up_to(network)
            or self._among(network, self._steps(self._graph.network, self._job.graph_steps))
            or self._in_the_backend()
        )

    def _up_to(self, network: Run) -> str | None:
        conversion, exporter = self._graph.conversion, self._job.exporter
        source = conversion.model.network
        if isinstance(source, onnx.ModelProto):
            if replaced := _custom_operators(source) - _custom_operators(network.graph):
                listed = ", ".join(sorted(replaced))
                raise GraphportError(
                    f"The export has replaced {listed}, and no runtime here runs the source."
                )
            original = self._watch(source)
            return self._parting(original, network) and self._among(original, self._export_steps())
        if exporter.layers is None:
            return None
        layers = exporter.layers(conversion, self._raw_feeds)
        if not parting_layer(layers, network, self._limit):
            return None
        first, *passes = self._export_steps()
        exported = self._watch(first.graph)
        if place := parting_layer(layers, exported, self._limit):
            return f"{first.label}, at {place}"
        return self._among(exported, passes)

    def _among(self, earlier: Run, steps: Iterable[_Step]) -> str | None:
        for step in steps:
            later = self._watch(step.graph)
            if place := self._parting(earlier if step.keeps_outputs else _inner(earlier), later):
                return f"{step.label}, at {place}"
            earlier = later
        return None

    def _in_the_backend(self) -> str | None:
        graph, suspect = self._graph.portable or self._graph.proto, self._suspect
        right = self._watch(graph)
        if not (at_the_end := self._parting(right, run_graph(suspect, graph, self._feeds))):
            return None
        where = f"the backend {suspect.backend.name}"
        if suspect.backend.framework:
            return f"{where}, which compiles the source's own network: at or before {at_the_end}"
        try:
            with stage("locate", suspect.backend.name, slow=True):
                place = self._parting(right, watch_graph(suspect, graph, self._feeds, right))
        except GraphportError:
            return f"{where}, which cannot show its inner tensors: at or before {at_the_end}"
        if place:
            return f"{where}, at {place}"
        return f"{where}, and only where it may fuse nodes: at or before {at_the_end}"

    def _export_steps(self) -> list[_Step]:
        job = self._job
        graph = export(replace(job, network_steps=(), conversion=self._graph.conversion))
        first = _Step(f"export ({job.exporter.name})", graph.proto)
        return [first, *self._steps(graph, job.network_steps)]

    def _steps(self, graph: Graph, steps: Sequence[Pass | Postprocessor]) -> Iterator[_Step]:
        """The graph after each step that changes it, as long as the fallback can run it."""
        for step in steps:
            before, graph = graph, apply_step(self._job, graph, step)
            if graph is not before and not graph.added_domains:
                kind = "pass" if isinstance(step, Pass) else "postprocess"
                yield _Step(f"{kind} ({step.name})", graph.proto, isinstance(step, Pass))

    def _parting(self, first: Run, second: Run) -> str | None:
        return parting_node(first, second, self._limit)

    def _watch(self, graph: onnx.ModelProto) -> Run:
        if time.monotonic() > self._deadline:
            raise GraphportError(f"The search stopped after {_MOST_SECONDS} seconds. {_SMALLER}")
        feeds = self._feeds_for(graph)
        if (size := inner_bytes(graph, feeds)) > _MOST_BYTES:
            raise GraphportError(f"The inner tensors would take {size / 2**30:.1f} GiB. {_SMALLER}")
        return watch_graph(self._fallback, graph, feeds)

    def _feeds_for(self, graph: onnx.ModelProto) -> Tensors:
        """Until a step changes them, the inputs are the raw network's."""
        changed = input_specs(self._graph.network.proto) != input_specs(self._graph.proto)
        finished = [(s.dtype, s.shape, s.meaning) for s in input_specs(self._graph.proto)]
        now = [(s.dtype, s.shape, s.meaning) for s in input_specs(graph)]
        return self._feeds if changed and now == finished else self._raw_feeds


def _custom_operators(graph: onnx.ModelProto) -> set[str]:
    inlined = {function.domain for function in graph.functions} | {"", "ai.onnx"}
    return {node.op_type for node in graph.graph.node if node.domain not in inlined}


def _inner(run: Run) -> Run:
    outputs = {value.name for value in run.graph.graph.output}
    return replace(run, tensors={n: t for n, t in run.tensors.items() if n not in outputs})
