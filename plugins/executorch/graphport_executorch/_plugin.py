"""Declares the ExecuTorch backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_onnx import DYNAMIC_OPERATORS

GRAPHPORT_API = 1


_SNIPPET = """\
import torch
from executorch.runtime import Runtime

program = Runtime.get().load_program(folder / "executorch/model.pte")
# For each input:
tensors = [torch.from_numpy(feeds[name].copy()) for name in input_names]
results = program.load_method("forward").execute(tensors)
outputs = {name: result.numpy().copy() for name, result in zip(names, results)}
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="executorch",
        summary="a .pte program for XNNPACK, for Android and iOS",
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "int8"}),
            dynamic_shapes=False,
            unsupported_operators=DYNAMIC_OPERATORS,
            full_range_int8=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_executorch._library:availability"),
        compile=deferred("graphport_executorch._compile:compile_graph"),
        open=deferred("graphport_executorch._runner:MethodRunner"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    summary = "it compiles and runs ExecuTorch's programs"
    yield Library(
        name="executorch", summary=summary, distributions=("executorch",), extra="executorch"
    )
