"""From a finished graph to the table of layers, and to the library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from graphport.graphs import interface_of, output_specs
from graphport.plugin import Artifact, Request
from graphport_native._delivered import write_library
from graphport_native._ends import classifier_head, described, detector_head, maps_of, resizing_of
from graphport_native._lowering import ENGINE, Lowering
from graphport_native._runner import table_file
from graphport_native._schedule import schedule
from graphport_native._table import Head, Level, Resizing, Table
from graphport_onnx.fixed import FixedGraph, unsupported
from graphport_vision import DECODED, SCORE_THRESHOLD, Classifier, Detector

_PER_ANCHOR = ("boxes", "scores", "factors", "keypoints", "keypoint_scores")


def compile_graph(artifact: Artifact, request: Request) -> dict[str, Any]:
    """The engine runs the network. What the graph does after that, it does by the description."""
    graph = onnx.load(artifact.model)
    interface, specs = interface_of(graph), output_specs(graph)
    model = described(interface.description) if interface else None
    origins = {spec.name: _origin(spec.name, model) for spec in specs}
    # Verification lowers the graph's threshold in a second build.
    constants = (each for each in graph.graph.initializer if each.name == SCORE_THRESHOLD)
    threshold = next((onnx.numpy_helper.to_array(each).item() for each in constants), None)

    def plan(lengths: Mapping[str, int]) -> tuple[Table, FixedGraph]:
        maps = [name for name, origin in origins.items() if origin == "map"]
        ends = list(dict.fromkeys([*maps, *(maps_of(model) if model else ())]))
        network = FixedGraph(artifact.model, lengths, ends)
        return _plan(network, model, maps, threshold, "anchors" in origins.values()), network

    usual = {name: axis.traced for name, axis in artifact.axes.items()}
    table, network = plan(usual)
    data = table.to_bytes()
    others = {name: min(axis.others, default=axis.traced) for name, axis in artifact.axes.items()}
    if others != usual and plan(others)[0].to_bytes() != data:
        raise unsupported(ENGINE, "layers that change with the input's size. Give a fixed --size")
    table_file(artifact).write_bytes(data)
    built: dict[str, Any] = {
        "outputs": origins,
        "vectors": [spec.name for spec in network.outputs if len(spec.shape) == 2],
    }
    if interface and len(specs) == len(interface.outputs):  # that second build has more
        built["target"] = write_library(artifact, request, interface, table)
    return built


def _origin(name: str, model: Detector | Classifier | None) -> str:
    """Which of the engine's results holds that output of the graph."""
    if isinstance(model, Classifier):
        return "scores" if name == "scores" else "map"
    if model and model.outputs == "final" and name in (*_PER_ANCHOR, "num_dets", "labels"):
        return "detections"
    return "anchors" if model and name.removeprefix(DECODED) in _PER_ANCHOR else "map"


def _plan(
    network: FixedGraph,
    model: Detector | Classifier | None,
    maps: Sequence[str],
    threshold: float | None,
    every_anchor: bool,
) -> Table:
    lowering = Lowering(network)
    views = {spec.name: lowering.view(spec.name) for spec in network.outputs}
    head, levels = Head(), list[Level]()
    if isinstance(model, Detector):
        head, levels = detector_head(model, views.__getitem__, threshold)
    elif model:
        head = classifier_head(model, views[maps_of(model)[0]])
    outputs = [views[name] for name in maps]
    whole = views.values() if every_anchor or not levels else outputs
    layers = schedule(lowering.builder.layers, whole, levels)
    resizing = resizing_of(model) if model else Resizing()
    return Table(lowering.builder.input.channels.size, layers, outputs, resizing, head, levels)
