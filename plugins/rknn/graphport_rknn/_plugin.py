"""Declares the RKNN backend."""

from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Backend, Capabilities, deferred, hookimpl
from graphport_onnx import DYNAMIC_OPERATORS
from graphport_rknn._options import RknnOptions, ToolkitOptions

GRAPHPORT_API = 1

_SNIPPET = """\
from rknnlite.api import RKNNLite

manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
built = next(each["built"] for each in manifest["backends"] if each["name"] == "rknn")
npu, settings = RKNNLite(), built["settings"]
if npu.load_rknn(str(folder / "rknn/model.rknn")) or npu.init_runtime():
    raise RuntimeError("The NPU cannot load the model.")
# For each input:
arrays = [a.astype("float32") if a.dtype == "uint8" else a for a in map(feeds.get, input_names)]
arrays = [a.transpose(0, 2, 3, 1).copy() if a.ndim == 4 else a for a in arrays]
if "mean_values" in settings:  # the file normalises the pixels itself
    arrays = [arrays[0] * np.float32(settings["std_values"]) + np.float32(settings["mean_values"])]
results = npu.inference(inputs=arrays, data_format=["nhwc"] * len(arrays))
pairs = zip(built["outputs"].items(), results)
outputs = {name: np.array(each, dtype).reshape(shape) for (name, (dtype, shape)), each in pairs}
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="rknn",
        summary="an .rknn file, for Rockchip's NPUs",
        options=(RknnOptions, ToolkitOptions),
        capabilities=Capabilities(
            precisions=frozenset({"fp16", "int8"}),
            own_precisions=frozenset({"fp16"}),
            dynamic_shapes=False,
            max_opset=19,
            unsupported_operators=DYNAMIC_OPERATORS,
            full_range_int8=True,
            int8_silu=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_rknn._toolkit:availability"),
        compile=deferred("graphport_rknn._compile:compile_graph"),
        open=deferred("graphport_rknn._runner:RknnRunner"),
        read_config=deferred("graphport_rknn._deploy_config:read_config"),
        snippet=_SNIPPET,
        client_templates=Path(__file__).with_name("client"),
    )
