"""Declares the ONNX Runtime backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, Request, deferred, hookimpl
from graphport_onnxruntime._options import ProviderOptions

GRAPHPORT_API = 1

_GPU_PROVIDERS = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "dml")
_SNIPPET = """\
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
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
