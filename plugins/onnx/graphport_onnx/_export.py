"""Fitting a network that is ONNX already to the request."""

from __future__ import annotations

from functools import partial

import onnx
from onnx import version_converter

from graphport.graphs import (
    all_nodes,
    declare,
    input_specs,
    is_large,
    opset_of,
    outline,
    output_specs,
)
from graphport.plugin import (
    Conversion,
    Extent,
    NetworkReference,
    OpsetTooLowError,
    RequestError,
    TensorSpec,
    brief,
)
from graphport_onnx._mmdeploy.nodes import lowest_opset, own_nodes
from graphport_onnx._mmdeploy.rewrite import with_standard_operators
from graphport_onnx._outlines import is_complete, put_weights_back
from graphport_onnx._runtime import SourceRunner
from graphport_onnx.examples import measure_outputs
from graphport_onnx.memory import graph_activations, graph_weights, require_memory


def export(conversion: Conversion) -> onnx.ModelProto:
    model, plan = conversion.model, conversion.plan
    _refuse_widening(conversion)
    require_memory(plan, graph_weights(model.network), partial(graph_activations, model.network))
    rewritten = not model.custom_domains and own_nodes(model.network)
    if rewritten and conversion.opset < (needed := lowest_opset(model.network)):
        raise OpsetTooLowError(
            f"Opset {conversion.opset} has no standard form of mmdeploy's operators.", needed
        )
    known = conversion.capabilities.custom_domains
    if model.reference is None and ("*" in known or model.custom_domains <= known):
        measured = output_specs(model.network)
    else:
        shared = isinstance(model.reference, NetworkReference)
        run = model.reference.run if shared else SourceRunner(model.network)
        if isinstance(run, SourceRunner):  # another loader may have a reference of its own
            run.open()
        measured = measure_outputs(run, plan)

    graph = onnx.ModelProto()
    graph.CopyFrom(model.network)
    # Old files list their weights as inputs, which keeps runtimes from folding them.
    inputs = [
        value for value in graph.graph.input if value.name in {spec.name for spec in plan.inputs}
    ]
    graph.graph.ClearField("input")
    graph.graph.input.extend(inputs)
    graph.ir_version = max(graph.ir_version, 4)
    graph.graph.ClearField("value_info")  # it may hold the shapes at which the file was traced
    input_axes = {
        d for spec in input_specs(model.network) for d in spec.shape if isinstance(d, str)
    }
    data_dependent = _depends_on_data(graph)
    outputs = [
        _keep_varying(spec, declared, input_axes) if data_dependent else spec
        for spec, declared in zip(measured, output_specs(graph), strict=True)
    ]
    declare(graph, [*plan.inputs, *outputs])
    graph = _at_opset(graph, conversion.opset)
    if rewritten:
        graph = with_standard_operators(graph, conversion.capabilities)
    declare(graph, outputs)
    return graph


def _at_opset(graph: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset == opset_of(graph):
        return graph
    # The converter of onnx 1.18 drops external data.
    light = outline(graph) if is_large(graph) else graph
    try:
        converted: onnx.ModelProto = version_converter.convert_version(
            light if is_complete(light) else graph, opset
        )
    except Exception as error:
        raise RequestError(
            f"The graph cannot be converted from opset {opset_of(graph)} to {opset}. "
            f"{brief(error)}",
            "Leave --opset out, or convert the original checkpoint with it.",
        ) from error
    put_weights_back(converted.graph, graph.graph)
    return converted


def _refuse_widening(conversion: Conversion) -> None:
    """What was fixed when the network was traced may be baked into it."""
    bundle, plan = conversion.model.bundle, conversion.plan
    fix = (
        "An ONNX graph's shapes can only be narrowed. "
        "For other shapes, convert the original checkpoint."
    )
    for wanted, present in zip(plan.inputs, input_specs(conversion.model.network), strict=True):
        for new, old in zip(wanted.shape, present.shape, strict=True):
            if isinstance(old, int) and new != old:
                raise RequestError(f"The source takes {present}, and cannot take {wanted}.", fix)
            if isinstance(old, str) and bundle:
                had = bundle.manifest.axes[old].extent
                asked = plan.axes[new].extent if isinstance(new, str) else Extent(new, new)
                if not had.covers(asked):
                    raise RequestError(
                        f"The bundle's {old} is {had}, and cannot become {asked}.", fix
                    )


def _depends_on_data(graph: onnx.ModelProto) -> bool:
    """Whether two runs at one shape can give different shapes, which measuring cannot see."""
    operators = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
    return any(node.op_type in operators or node.domain for node in all_nodes(graph))


def _keep_varying(measured: TensorSpec, declared: TensorSpec, input_axes: set[str]) -> TensorSpec:
    """Trust a measured length only if the file declares it, or ties it to an input's axis."""
    stated = (
        declared.shape
        if len(declared.shape) == len(measured.shape)
        else ("?",) * len(measured.shape)
    )
    shape = tuple(
        f"{measured.name}_dim{index}"
        if isinstance(seen, int) and said not in {seen, *input_axes} - {"?"}
        else seen
        for index, (seen, said) in enumerate(zip(measured.shape, stated, strict=True))
    )
    return measured.model_copy(update={"shape": shape})
