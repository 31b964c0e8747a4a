"""A loader whose network gives stored maps, so that decoding and NMS can be tried alone."""

import numpy as np
import onnx
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from graphport.plugin import Claim, Exporter, Extent, Loader, Model, NetworkReference, hookimpl

GRAPHPORT_API = 1

#: Set by a test: the description, and the maps by name.
current = {}


def load(source, request):
    detector, maps = current["detector"], current["maps"]
    batch = len(next(iter(maps.values())))
    inputs = [make_tensor_value_info("images", 1, [batch, 3, *detector.preprocess.size])]
    outputs = [make_tensor_value_info(name, 1, array.shape) for name, array in maps.items()]
    nodes = [
        make_node("Constant", [], [n], value=onnx.numpy_helper.from_array(np.float32(a)))
        for n, a in maps.items()
    ]
    graph = make_model(
        make_graph(nodes, "maps", inputs, outputs),
        opset_imports=[make_opsetid("", 11)],
        ir_version=6,
    )
    return Model(
        name="maps",
        task="detection",
        framework="maps",
        network=graph,
        outputs=tuple(maps),
        description=detector.as_json(),
        reference=NetworkReference(lambda feeds: {n: np.float32(a[:1]) for n, a in maps.items()}),
        batch=Extent(batch, batch),
        opset=11,
    )


@hookimpl
def graphport_loaders():
    yield Loader(name="maps", summary="", claim=lambda source: Claim.NONE, load=load)


@hookimpl
def graphport_exporters():
    yield Exporter(name="maps", summary="", framework="maps", export=lambda c: c.model.network)
