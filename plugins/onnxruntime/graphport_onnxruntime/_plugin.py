"""Declares the ONNX Runtime backend."""

from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Backend, Capabilities, Library, Request, deferred, hookimpl
from graphport_onnxruntime._options import ProviderOptions

GRAPHPORT_API = 1

_GPU_PROVIDERS = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "dml")
_SNIPPET = """\
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
# Without this, INT8 sums overflow on x86 CPUs that have no VNNI.
options.add_session_config_entry("session.x64quantprecision", "1")
session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
# For each input:
outputs = dict(zip(names, session.run(names, feeds)))
"""


def _needs_gpu(request: Request) -> bool:
    return (request.read(ProviderOptions).provider or "").lower().startswith(_GPU_PROVIDERS)


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="onnxruntime",
        summary="ONNX Runtime, on the execution provider of your choice",
        options=(ProviderOptions,),
        availability=deferred("graphport_onnxruntime._runner:availability"),
        open=deferred("graphport_onnxruntime._runner:SessionRunner"),
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "int8"}), layers_in_loops=True
        ),
        default=True,
        external_data=True,
        needs_gpu=_needs_gpu,
        snippet=_SNIPPET,
        client_templates=Path(__file__).with_name("client"),
        read_config=deferred("graphport_onnxruntime._deploy_config:read_config"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    builds = ("", "-gpu", "-directml", "-openvino", "-rocm", "-migraphx", "-training")
    yield Library(
        name="onnxruntime",
        summary="it runs ONNX files",
        distributions=tuple(f"onnxruntime{build}" for build in builds),
        load=deferred("graphport_onnxruntime._runner:import_runtime"),
    )
