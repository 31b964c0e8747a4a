"""The probe: a copy of the finished graph that shows its inner tensors."""

from pathlib import Path

import onnx

from graphport._api.adapter import Adapter
from graphport._api.records import Contract
from graphport._support.messages import VerificationError
from graphport._support.onnx_files import find_weights
from graphport._support.weights import write_graph


def write_probe(
    model: Path, adapter: Adapter, contract: Contract | None, folder: Path
) -> Path | None:
    """A copy of the graph with the adapter's taps and constants. None if none is needed."""
    if not adapter.taps and not adapter.probe_constants:
        return None
    graph = onnx.load(model, load_external_data=False)
    outputs = {value.name for value in graph.graph.output}
    computed = {name for node in graph.graph.node for name in node.output}
    taps = [name for name in adapter.taps if name not in outputs]
    if contract:  # what it has renamed, it gives back when it is read
        taps = [name for name in taps if name in computed]
    if not taps and not adapter.probe_constants:
        return None

    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    if lost := (set(taps) - computed) | (set(adapter.probe_constants) - set(constants)):
        raise VerificationError(
            f"The graph has lost tensors that verification reads: {', '.join(sorted(lost))}.",
            "A postprocessor or a pass has renamed or removed them; it must keep them.",
        )
    for name, value in adapter.probe_constants.items():
        constants[name].CopyFrom(onnx.numpy_helper.from_array(value, name))
    known = {value.name: value for value in graph.graph.value_info}
    for name in taps:
        unshaped = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        graph.graph.output.append(known.get(name, unshaped))
    path = folder / "probe.onnx"
    find_weights(graph, model)
    write_graph(graph, path)
    return path
