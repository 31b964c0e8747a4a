"""Declares the QNN backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_onnx import DYNAMIC_OPERATORS
from graphport_qnn._options import QnnOptions

GRAPHPORT_API = 1


_SNIPPET = """\
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
import onnxruntime_qnn as qnn

onnxruntime.disable_telemetry_events()
onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
options = onnxruntime.SessionOptions()
options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
session = onnxruntime.InferenceSession(folder / "qnn/model.qnn.onnx", options)
# For each input:
floats = {n: a.astype("float32") if a.dtype == "uint8" else a for n, a in feeds.items()}
outputs = dict(zip(names, session.run(names, floats)))
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="qnn",
        summary="a compiled context for Qualcomm's NPUs, in an ONNX file",
        options=(QnnOptions,),
        capabilities=Capabilities(
            precisions=frozenset({"fp16", "int8"}),
            own_precisions=frozenset({"fp16"}),
            # The NPU's sigmoid is off by up to 8e-4, which is 13% of SCRFD's many small scores.
            tolerance=0.2,
            dynamic_shapes=False,
            unsupported_operators=DYNAMIC_OPERATORS,
            full_range_int8=True,
            int8_silu=True,
        ),
        availability=deferred("graphport_qnn._library:availability"),
        compile=deferred("graphport_qnn._compile:compile_graph"),
        open=deferred("graphport_qnn._runner:ContextRunner"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    summary = "it compiles for Qualcomm's NPUs, and emulates them"
    yield Library(
        name="onnxruntime_qnn", summary=summary, distributions=("onnxruntime-qnn",), extra="qnn"
    )
