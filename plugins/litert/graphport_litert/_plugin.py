"""Declares the LiteRT backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_onnx import DYNAMIC_OPERATORS

GRAPHPORT_API = 1


_SNIPPET = """\
from ai_edge_litert.interpreter import Interpreter

runner = Interpreter(str(folder / "litert/model.tflite")).get_signature_runner()
# For each input:
# Inputs and outputs with four axes have their channels last. Bytes have that already.
maps = {name: a for name, a in feeds.items() if a.ndim == 4 and a.dtype == "float32"}
results = runner(**feeds | {name: a.transpose(0, 2, 3, 1) for name, a in maps.items()})
outputs = {n: a.transpose(0, 3, 1, 2) if a.ndim == 4 else a for n, a in results.items()}
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="litert",
        summary="a .tflite file, for Android, iOS and boards",
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "int8"}),
            own_precisions=frozenset({"fp16"}),
            dynamic_shapes=False,
            unsupported_operators=DYNAMIC_OPERATORS,
            full_range_int8=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_litert._library:availability"),
        compile=deferred("graphport_litert._compile:compile_graph"),
        map_tensors=deferred("graphport_litert._compile:map_tensors"),
        open=deferred("graphport_litert._runner:InterpreterRunner"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    summary = "it runs LiteRT's files"
    yield Library(name="ai_edge_litert", summary=summary, distributions=("ai-edge-litert",))
