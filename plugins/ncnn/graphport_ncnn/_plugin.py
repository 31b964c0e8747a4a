"""Declares the ncnn backend."""

from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_ncnn._options import NcnnOptions
from graphport_onnx import DYNAMIC_OPERATORS

GRAPHPORT_API = 1


_SNIPPET = """\
import ncnn

manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
built = next(each["built"] for each in manifest["backends"] if each["name"] == "ncnn")
net, stem = ncnn.Net(), folder / "ncnn/model"
if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
    raise RuntimeError("ncnn cannot load the model.")
# For each input:
outputs = {}
with net.create_extractor() as extractor:
    for name, blob in zip(input_names, built["inputs"]):
        array = feeds[name].astype("float32", order="C")
        extractor.input(blob["name"], ncnn.Mat(array, blob["batch_index"]).clone())
    for name, blob in zip(names, built["outputs"]):
        array = extractor.extract(blob["name"])[1].numpy(batch_index=blob["batch_index"])
        outputs[name] = array.reshape(blob["shape"]).astype(blob["dtype"])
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
            unsupported_operators=DYNAMIC_OPERATORS | {"ArgMax"},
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
        client_templates=Path(__file__).with_name("client"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="ncnn", summary="it runs ncnn's files", distributions=("ncnn",))
