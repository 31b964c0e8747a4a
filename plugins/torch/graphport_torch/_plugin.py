"""Declares PyTorch's modules as sources, and its two ONNX exporters."""

from collections.abc import Iterator

from graphport.plugin import Claim, Exporter, Library, Loader, Source, deferred, hookimpl
from graphport_torch._module.options import ModuleOptions
from graphport_torch._state import preserved_state
from graphport_vision import TaskOptions

GRAPHPORT_API = 1
GRAPHPORT_LAZY_IMPORTS = {
    "torch": ("cuda.bindings.driver", "cuda.bindings.runtime"),
    "torchvision": (
        "torch._dynamo.utils:is_compile_supported",
        "torchvision.datasets",
        "torchvision.models",
    ),
}


def _claim(source: Source) -> Claim:
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(source.value).__mro__}
    return Claim.GENERIC if "torch.nn.modules.module.Module" in kinds else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="module",
        summary="any torch.nn.Module, given to graphport.convert in Python",
        options=(ModuleOptions, TaskOptions),
        claim=_claim,
        load=deferred("graphport_torch._module.loader:load"),
        context=preserved_state,
    )


@hookimpl
def graphport_exporters() -> Iterator[Exporter]:
    yield Exporter(
        name="torchscript",
        summary="PyTorch's tracing exporter: the faster one, and the only way to low opsets",
        framework="torch",
        layers=deferred("graphport_torch._diagnosis:layers"),
        export=deferred("graphport_torch._export:export_torchscript"),
        rounding_noise=deferred("graphport_torch._diagnosis:RoundingNoise"),
        default=True,
    )
    yield Exporter(
        name="dynamo",
        summary="PyTorch's newer exporter, built on torch.export",
        framework="torch",
        layers=deferred("graphport_torch._diagnosis:layers"),
        export=deferred("graphport_torch._export:export_dynamo"),
        rounding_noise=deferred("graphport_torch._diagnosis:RoundingNoise"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="torch", summary="it builds and traces networks", distributions=("torch",))
