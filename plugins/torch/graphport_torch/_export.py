"""Exporting a ``torch.nn.Module``, with the opset and the axes that were asked for.

The module takes the plan's inputs in order, and returns a tensor or a tuple of tensors.
"""

from __future__ import annotations

import inspect
import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, cast

import onnx
import torch

from graphport.graphs import add_weights, declare, opset_of
from graphport.plugin import (
    Conversion,
    GraphportError,
    OpsetTooLowError,
    RequestError,
    Tensors,
    TensorSpec,
    UnavailableError,
    brief,
)
from graphport_onnx.examples import example_feeds, measure_outputs
from graphport_torch._memory import require_room
from graphport_torch._module.branches import check_branches, trace
from graphport_torch._module.flat import Flat
from graphport_torch._module.tape import recording
from graphport_torch._state import patched

_HIGHEST_TORCHSCRIPT_OPSET = 20
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or")
_LOWEST_DYNAMO_OPSET = 18
#: Weights of more elements are taken from torch as they are, and not from its file.
_FEW = 1024
#: The lengths of their outputs can depend on values.
_COUNTING = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}


def export_torchscript(conversion: Conversion) -> onnx.ModelProto:
    if conversion.opset > _HIGHEST_TORCHSCRIPT_OPSET:
        raise RequestError(
            f"The torchscript exporter writes opsets up to {_HIGHEST_TORCHSCRIPT_OPSET}.",
            "Lower --opset, or add --exporter dynamo.",
        )
    return _export(conversion, _trace)


def export_dynamo(conversion: Conversion) -> onnx.ModelProto:
    # Asked for less, it writes 18 all the same or converts the result unreliably.
    if conversion.opset < _LOWEST_DYNAMO_OPSET:
        raise OpsetTooLowError(
            f"The dynamo exporter starts at opset {_LOWEST_DYNAMO_OPSET}.", _LOWEST_DYNAMO_OPSET
        )
    if "dynamic_shapes" not in inspect.signature(torch.onnx.export).parameters:
        raise UnavailableError(
            f"torch {torch.__version__} has no dynamo exporter.",
            "Leave --exporter out, or upgrade torch.",
        )
    return _export(conversion, _capture)


def _export(conversion: Conversion, write: Callable[..., onnx.ModelProto]) -> onnx.ModelProto:
    network, plan, names = (
        conversion.model.network.eval(),
        conversion.plan,
        conversion.model.outputs,
    )

    def run(feeds: Tensors) -> Tensors:
        outputs = network(*map(torch.from_numpy, feeds.values()))
        tensors = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}

    require_room(network, plan)
    # A loader knows what its own networks do. Of a user's module nothing is known.
    unknown = isinstance(network, Flat)
    checked = unknown and conversion.request.given.get("verify", True)
    traces, feeds = write is _trace, example_feeds(plan)
    with torch.no_grad(), _quiet(), _plain_attention():
        outputs = measure_outputs(run, plan)
        with recording(network) if checked and traces else nullcontext() as tape:
            graph = write(
                conversion,
                tuple(map(torch.from_numpy, feeds.values())),
                input_names=[spec.name for spec in plan.inputs],
                output_names=list(names),
                opset_version=conversion.opset,
            )
        outputs = _with_varying_counts(graph, outputs) if unknown else outputs
        declare(graph, [*plan.inputs, *outputs])
        if checked and (tape := tape or trace(network, feeds)):
            check_branches(network, plan, tape, graph, keeps_numbers=not traces)
    if opset_of(graph) != conversion.opset:
        raise RequestError(
            f"The exporter cannot write this network in opset {conversion.opset}; "
            f"it gave {opset_of(graph)}.",
            f"Use --opset {opset_of(graph)}.",
        )
    return graph


def _with_varying_counts(
    graph: onnx.ModelProto, measured: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """A length that follows the data can be the same in every run that has measured it."""
    counted: set[str] = set()
    for node in graph.graph.node:
        if node.op_type in _COUNTING or counted.intersection(node.input):
            counted.update(node.output)
    specs = []
    for spec, value in zip(measured, graph.graph.output, strict=True):
        shape, inferred = list(spec.shape), value.type.tensor_type.shape.dim
        for axis in range(len(shape)) if spec.name in counted else ():
            known = len(inferred) == len(shape) and inferred[axis].dim_value
            if isinstance(shape[axis], int) and not (known and shape[axis]):
                shape[axis] = f"{spec.name}_dim{axis}"
        specs.append(spec.model_copy(update={"shape": tuple(shape)}))
    return tuple(specs)


def _varying(conversion: Conversion) -> dict[str, dict[int, str]]:
    return {
        spec.name: {index: dim for index, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for spec in conversion.plan.inputs
    }


def _trace(
    conversion: Conversion, example: tuple[torch.Tensor, ...], **settings: Any
) -> onnx.ModelProto:
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        settings["dynamo"] = False
    file: Any = io.BytesIO()
    network = conversion.model.network
    # The loaders' own networks divide no negative numbers, and keep the smaller graph.
    rounding = _floor_division(conversion.opset) if isinstance(network, Flat) else nullcontext()
    try:
        if any(isinstance(part, torch.jit.ScriptModule) for part in network.modules()):
            # The exporter's own tracing refuses those.
            network = torch.jit.trace(network, example, check_trace=False)
        with rounding, _weights_set_aside() as weights:
            torch.onnx.export(network, example, file, dynamic_axes=_varying(conversion), **settings)
    except Exception as error:
        text = str(error)
        operator = re.search(r"operator '([^']+)'", text)
        if since := re.search(r"added in version (\d+)", text):
            what = operator[1] if operator else "An operator of this network"
            raise OpsetTooLowError(f"{what} needs opset {since[1]}.", int(since[1])) from error
        raise GraphportError(
            f"The network could not be traced. {brief(error)}",
            "Try --exporter dynamo, or fixed shapes.",
        ) from error
    graph = onnx.load_from_string(file.getvalue())
    _cast_bool_inputs(graph.graph)
    inputs = [value for value in graph.graph.input if value.name not in weights]
    graph.graph.ClearField("input")
    graph.graph.input.extend(inputs)
    add_weights(graph, weights)
    return graph


@contextmanager
def _weights_set_aside() -> Iterator[dict[str, Any]]:
    """Gives the folded weights, which the exporter then writes as inputs.

    It would hold four more copies of them, and no more than 2 GB.
    """
    weights: dict[str, Any] = {}
    name = "_jit_pass_onnx_deduplicate_initializers"  # its last pass over the weights
    last_pass = getattr(torch._C, name, None)

    def set_aside(*arguments: Any) -> dict[str, torch.Tensor]:
        assert last_pass
        tensors = last_pass(*arguments)
        for key, tensor in tensors.items():
            if tensor.numel() > _FEW and tensor.dtype == torch.float32:
                weights[key] = tensor.detach().numpy()
        return {key: tensor for key, tensor in tensors.items() if key not in weights}

    with patched(vars(torch._C), {name: set_aside} if last_pass else {}):
        yield weights


@contextmanager
def _floor_division(opset: int) -> Iterator[None]:
    """torch's ``//`` rounds down, and its exporter's rounds towards zero."""
    from torch.onnx import symbolic_opset10, utils

    # torch 2.0 wants a class as the first annotation, and before Python 3.11 Any is none.
    def divide(graph: object, left: Any, right: Any) -> Any:
        return symbolic_opset10.div(cast(Any, graph), left, right, "floor")

    # A function that the caller has registered is found only in torch's private registry.
    registry = sys.modules[utils.register_custom_op_symbolic.__module__].registration.registry
    with ExitStack() as restore:
        for operator in ("aten::floor_divide", "aten::floordiv"):
            functions = registry.get_function_group(operator)._functions
            if functions.overridden(opset):
                restore.callback(functions.override, opset, functions[opset])
            utils.register_custom_op_symbolic(operator, divide, opset)
            restore.callback(utils.unregister_custom_op_symbolic, operator, opset)
        yield


def _cast_bool_inputs(graph: onnx.GraphProto) -> None:
    """torch sums and ranks a comparison's booleans. Its exporter leaves out ONNX's cast."""
    types = {"CumSum": onnx.TensorProto.INT64, "ArgMax": onnx.TensorProto.INT32}
    booleans = {node.output[0] for node in graph.node if node.op_type in _COMPARISONS}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type in types and node.input[0] in booleans:
            name = f"{node.output[0]}_counted"
            new = onnx.helper.make_node("Cast", node.input[:1], [name], to=types[node.op_type])
            node.input[0] = name
            graph.node.insert(place, new)


def _capture(
    conversion: Conversion, example: tuple[torch.Tensor, ...], **settings: Any
) -> onnx.ModelProto:
    # DYNAMIC fails if the network fixes the axis, where AUTO would bake it in.
    shapes = tuple(
        dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in _varying(conversion).values()
    )
    taken = inspect.signature(conversion.model.network.forward).parameters.values()
    packed = any(each.kind == each.VAR_POSITIONAL for each in taken)
    try:
        program = torch.onnx.export(
            conversion.model.network,
            example,
            dynamo=True,
            dynamic_shapes=(shapes,) if packed else shapes,
            verbose=False,
            **settings,
        )
    except ImportError:
        raise
    except Exception as error:
        raise GraphportError(
            f"The network could not be captured. {brief(error.__cause__ or error)}",
            "Try --exporter torchscript, or fixed shapes.",
        ) from error
    assert program is not None
    ends = (*program.model.graph.inputs, *program.model.graph.outputs)
    stored, end_names = program.model.graph.initializers, {value.name for value in ends}
    for value in [*stored.values(), *(v for node in program.model.graph for v in node.outputs)]:
        if value.name in end_names and value not in ends:  # it names values after their operators
            value.name = f"inner/{value.name}"
    names = [n for n, v in stored.items() if v.const_value and v.const_value.size > _FEW]
    weights = {name: cast(Any, stored.pop(name).const_value).numpy() for name in names}
    graph: onnx.ModelProto = program.model_proto
    graph.graph.ClearField("value_info")  # it speaks of axes by the exporter's own names
    add_weights(graph, weights)
    return graph


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The fused kernel of ``nn.MultiheadAttention`` has no form in ONNX."""
    switch = getattr(torch.backends, "mha", None)  # from torch 2.2 on
    with ExitStack() as stack:
        if switch:
            stack.callback(switch.set_fastpath_enabled, switch.get_fastpath_enabled())
            switch.set_fastpath_enabled(False)
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of what might have gone wrong. The checks find out."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        # On a failure torch prints the whole graph, with a switch that it turns on by itself.
        silenced = patched(vars(torch._C), {"_jit_onnx_log": lambda *arguments: None})
        with warnings.catch_warnings(), silenced:
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
