"""Export and postprocessing, with the graph held to the request after every step."""

import gc
import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace

import onnx
from onnx import ModelProto

from graphport._api.backends import Artifact
from graphport._api.data import Conversion
from graphport._api.records import Contract, OpsetTooLowError, Pass, Postprocessor
from graphport._api.stages import ConversionJob, Graph
from graphport._bundle.manifest import Check, step_entry
from graphport._options import Request
from graphport._support.atomic import scratch_folder
from graphport._support.memory import release_memory
from graphport._support.messages import (
    GraphportError,
    RequestError,
    VerificationError,
    brief,
    note,
    stage,
)
from graphport._support.weights import is_large, outline, settled, weights_in, write_graph
from graphport.graphs import GraphEditor, all_nodes, input_specs, opset_of, output_specs

_STANDARD_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml"})
#: For fewer weights, a collection would cost more time than it saves memory.
_WORTH_COLLECTING, _WORTH_COLLECTING_OFTEN = 2**24, 2**26
_FAULTY_STEP = "That step's plugin is at fault. Report this; --skip-pass NAME leaves a pass out."


def export(job: ConversionJob) -> Graph:
    """The raw network of ``job`` as ONNX, after the passes that belong to it."""
    with stage("export", job.exporter.name, slow=True):
        conversion, proto = _export(job, job.conversion)
        check_size(job, proto)
        _require_same("inputs", map(str, conversion.plan.inputs), map(str, input_specs(proto)))
        _require_same("outputs", conversion.model.outputs, (o.name for o in proto.graph.output))
        graph = Graph(proto, conversion, conversion.plan.axes)
        graph = _accept(graph, "export", job.exporter.name, proto)
        del proto  # or it would outlast the pass that replaces it
    _free_copies(graph)
    for step in job.network_steps:
        graph = replace(apply_step(job, graph, step), origin=None)
        _free_copies(graph, _WORTH_COLLECTING_OFTEN)
    return replace(graph, origin=None)


def postprocess(job: ConversionJob, network: Graph) -> Graph:
    """The finished graph: ``network`` with the postprocessors, passes and contract of ``job``."""
    graph = network
    for step in job.graph_steps:
        graph = apply_step(job, graph, step)
        _free_copies(network, _WORTH_COLLECTING_OFTEN)
    if job.contract:
        graph = _attach(graph, job.contract)
    with stage("check"):
        _check_and_strip(graph)
    _free_copies(network)
    return graph


def _free_copies(network: Graph, above: int = _WORTH_COLLECTING) -> None:
    """Exporters and graph editors leave copies of the weights in reference cycles."""
    if sum(math.prod(each.dims) for each in network.proto.graph.initializer) > above:
        gc.collect()
    release_memory()


def apply_step(job: ConversionJob, graph: Graph, step: Postprocessor | Pass) -> Graph:
    """``graph`` after one ``step`` of ``job``, or that very one if the step changes nothing."""
    kind = "pass" if isinstance(step, Pass) else "postprocess"
    with stage(kind, step.name, slow=True):
        proto = settled(step.run(deepcopy(graph.proto), graph.conversion), job.workspace)
        if proto == graph.proto:
            return graph
        if isinstance(step, Postprocessor):
            return _accept(graph, kind, step.name, proto, step.custom_domains)
        changed = rewritten(graph, kind, step.name, proto, step.custom_domains)
        # A pass changes no result, so the conversion can do without one that fails.
        if changed.added_domains or _loads(job, proto) or not _loads(job, graph.proto):
            return changed
        note(f"The pass {step.name} makes a graph that does not load, and is left out.")
        return graph


def rewritten(
    graph: Graph, kind: str, name: str, proto: ModelProto, domains: frozenset[str] = frozenset()
) -> Graph:
    """``graph`` with ``proto`` in its place, which must have the same inputs and outputs.

    ``kind`` and ``name`` are those of the step, and ``domains`` the operator domains that it adds.
    """
    ends = ((*input_specs(each), *output_specs(each)) for each in (graph.proto, proto))
    _require_same("inputs and outputs", *(map(str, specs) for specs in ends))
    return _accept(graph, kind, name, proto, domains)


def check_size(job: ConversionJob, proto: ModelProto) -> None:
    """Refuse a large graph where something would need it in one file."""
    if not is_large(proto):
        return
    cause = "The model's weights are over the 2 GB that one ONNX file holds"
    if lacking := [each.name for each in job.backends if not each.external_data]:
        cause += f", and {lacking[0]} takes no external data."
        raise RequestError(cause, "Choose another backend, or a smaller model.")
    if job.lossy:
        cause += ", and such a model cannot be converted to a lower precision."
        raise RequestError(cause, "Keep the source's precision, or use a smaller model.")
    if job.layout and not job.layout.compiled:
        cause += ", and this command writes a single one."
        raise RequestError(cause, "Convert it to a bundle, which has a file for its weights.")


def _export(job: ConversionJob, conversion: Conversion) -> tuple[Conversion, ModelProto]:
    highest = min(filter(None, (conversion.capabilities.max_opset, onnx.defs.onnx_opset_version())))
    if conversion.opset > highest:
        cause = f"Opset {conversion.opset} is too new for the backend or for the installed onnx."
        raise RequestError(cause, f"Use --opset {highest} or lower.")
    try:
        with weights_in(job.workspace):
            return conversion, settled(job.exporter.export(conversion), job.workspace)
    except OpsetTooLowError as error:
        if job.options.opset or error.needed <= conversion.opset:
            raise
        note(f"{error.cause} Using opset {error.needed}.")
        conversion = replace(conversion, opset=error.needed)
    return _export(job, conversion)


def _attach(graph: Graph, contract: Contract) -> Graph:
    with stage("contract", contract.name):
        attached = contract.attach(deepcopy(graph.proto), graph.conversion)
        editor = GraphEditor(attached, contract.name)
        for old, new in contract.inputs.items():
            editor[old].name = new
        proto = editor.finish()
        # A contract may give the axes other names.
        renamed = {
            new: old
            for before, after in zip(input_specs(graph.proto), input_specs(proto), strict=True)
            for old, new in zip(before.shape, after.shape, strict=True)
            if isinstance(old, str) and isinstance(new, str)
        }
        return _accept(graph, "contract", contract.name, proto, contract.custom_domains, renamed)


def _accept(
    graph: Graph,
    kind: str,
    name: str,
    proto: ModelProto,
    domains: frozenset[str] = frozenset(),
    renamed: Mapping[str, str] | None = None,
) -> Graph:
    """Take a step's result, if it has kept the opset, the dynamic axes and the operator domains."""
    conversion, added, renamed = graph.conversion, graph.added_domains | domains, renamed or {}
    _require_same("opset", [conversion.opset], [opset_of(proto)])
    dims = (dim for spec in input_specs(proto) for dim in spec.shape if isinstance(dim, str))
    dynamic = {renamed.get(dim, dim) for dim in dims}
    _require_same("dynamic axes", sorted(conversion.plan.axes), sorted(dynamic))
    allowed = _STANDARD_DOMAINS | conversion.model.custom_domains | added
    allowed |= {function.domain for function in proto.functions}
    if custom := {f"{n.domain}::{n.op_type}" for n in all_nodes(proto) if n.domain not in allowed}:
        cause = f"The graph has operators that are not standard: {', '.join(sorted(custom))}."
        raise VerificationError(cause, _FAULTY_STEP)
    steps = (*graph.steps, step_entry(kind, name))
    portable = graph.portable or (graph.proto if domains else None)
    axes = {**graph.axes, **{new: graph.axes[old] for new, old in renamed.items()}}
    return Graph(proto, conversion, axes, steps, added, portable, graph.network)


def _loads(job: ConversionJob, proto: ModelProto) -> bool:
    with scratch_folder() as folder:
        write_graph(outline(proto), folder / "model.onnx")
        try:
            backend = job.registry.fallback_backend()
            backend.open(Artifact(folder / "model.onnx", folder), Request()).close()
        except MemoryError:
            raise
        except Exception:  # each runtime has errors of its own
            return False
    return True


def _check_and_strip(graph: Graph) -> None:
    first: dict[str, str] = {}
    for node in all_nodes(graph.proto):
        if node.op_type in graph.conversion.capabilities.unsupported_operators:
            first.setdefault(node.op_type, node.name or node.output[0])
    if first:
        listed = ", ".join(f"{kind} (node {name!r})" for kind, name in sorted(first.items()))
        raise RequestError(
            f"The backend cannot take these operators: {listed}.",
            "Choose another backend, or a form of the outputs that does without them.",
        )
    for proto in filter(None, (graph.network.proto, graph.portable, graph.proto)):
        _strip(proto)
    try:
        onnx.checker.check_model(outline(graph.proto))
    except onnx.checker.ValidationError as error:
        cause = f"The graph is not valid ONNX. {brief(error)}"
        raise GraphportError(cause, _FAULTY_STEP) from error


def graph_check(graph: Graph) -> Check:
    """What ``postprocess`` has made sure of."""
    conversion = graph.conversion
    axes = ", ".join(f"{name} {axis.extent}" for name, axis in conversion.plan.axes.items())
    domains = ", ".join(sorted(conversion.model.custom_domains | graph.added_domains))
    operators = f"operators from {domains}" if domains else "standard operators"
    detail = f"opset {conversion.opset}, {operators}, {axes or 'fixed shapes'}"
    return Check(name="graph", status="passed", detail=detail)


def _require_same(what: str, expected: Iterable[object], actual: Iterable[object]) -> None:
    expected, actual = list(expected), list(actual)
    if expected != actual:
        if len(expected) == len(actual):
            pairs = [(e, a) for e, a in zip(expected, actual, strict=True) if e != a]
            expected, actual = [e for e, _ in pairs], [a for _, a in pairs]
        was, now = ("; ".join(map(str, side)) or "none" for side in (expected, actual))
        cause = f"The graph's {what} should be {was}, but it has {now}."
        raise VerificationError(cause, _FAULTY_STEP)


def _strip(graph: ModelProto) -> None:
    """In place: no local paths, and the lowest IR version, as old runtimes refuse newer ones."""
    for node in all_nodes(graph):
        # Exporters put stack traces with local paths into both.
        del node.metadata_props[:]
        node.ClearField("doc_string")
    used = {"", *(node.domain for node in all_nodes(graph))}
    imports = [entry for entry in graph.opset_import if entry.domain in used | {"ai.onnx"}]
    graph.ClearField("opset_import")
    graph.opset_import.extend(imports)
    # Weights that are not inputs came with IR 4, and local functions with IR 8.
    lowest = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    graph.ir_version = max(lowest, 8 if graph.functions else 4)
