"""Declares the ncnn backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_ncnn._options import NcnnOptions

GRAPHPORT_API = 1

#: Those that graphport's own steps use. Others show when pnnx has converted the graph.
_LACKING = ("ArgMax", "If", "Loop", "NonMaxSuppression", "NonZero", "RoiAlign", "TopK")

_SNIPPET = """\
import json

import ncnn

with open("manifest.json", encoding="utf-8") as file:
    built = next(b["built"] for b in json.load(file)["backends"] if b["name"] == "ncnn")
net = ncnn.Net()
assert net.load_param("ncnn/model.param") == net.load_model("ncnn/model.bin") == 0
outputs = {}
with net.create_extractor() as extractor:
    for blob, array in zip(built["inputs"], feeds.values()):
        array = array.astype("float32", order="C")
        extractor.input(blob["name"], ncnn.Mat(array, batch_index=blob["batch_index"]).clone())
    for name, blob in zip(names, built["outputs"]):
        mat = extractor.extract(blob["name"])[1]
        outputs[name] = mat.numpy(batch_index=blob["batch_index"]).reshape(blob["shape"]).copy()
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="ncnn",
        summary="ncnn's param and bin files, for phones and boards",
        options=(NcnnOptions,),
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "int8"}),
            dynamic_shapes=False,
            unsupported_operators=frozenset(_LACKING),
            own_precisions=frozenset({"fp16"}),
            symmetric_int8=True,
            float_bias=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_ncnn._library:availability"),
        compile=deferred("graphport_ncnn._compile:compile_graph"),
        map_tensors=deferred("graphport_ncnn._compile:map_tensors"),
        open=deferred("graphport_ncnn._runner:NetRunner"),
        read_config=deferred("graphport_ncnn._deploy_config:read_config"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="ncnn", summary="it runs ncnn's files", distributions=("ncnn",))
