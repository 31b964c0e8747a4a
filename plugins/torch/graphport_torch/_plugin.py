"""Declares PyTorch's two ONNX exporters."""

from collections.abc import Iterator

from graphport.plugin import Exporter, Library, deferred, hookimpl

GRAPHPORT_API = 1


@hookimpl
def graphport_exporters() -> Iterator[Exporter]:
    yield Exporter(
        name="torchscript",
        summary="PyTorch's tracing exporter: the faster one, and the only way to low opsets",
        framework="torch",
        export=deferred("graphport_torch._export:export_torchscript"),
        default=True,
    )
    yield Exporter(
        name="dynamo",
        summary="PyTorch's newer exporter, built on torch.export",
        framework="torch",
        export=deferred("graphport_torch._export:export_dynamo"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="torch", summary="it builds and traces networks", distributions=("torch",))
