"""Declares the native backend."""

from collections.abc import Iterator
from pathlib import Path

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_native._options import KernelOptions, NativeOptions

GRAPHPORT_API = 1

_CAPABILITIES = Capabilities(
    precisions=frozenset({"fp32", "int8"}),
    # The engine decodes and selects by itself. These keep other steps out of the graph.
    unsupported_operators=frozenset({"ArgMax", "Loop", "NonZero"}),
    defaults={"embed_preprocess": True, "fixed_size": True},
    float_bias=True,
    int8_per_channel=True,
    int8_operators=frozenset({"Conv"}),
)


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="native",
        summary="one small C library, from pixels to results",
        options=(NativeOptions, KernelOptions),
        capabilities=_CAPABILITIES,
        check_plan=deferred("graphport_native._ends:check_plan"),
        availability=deferred("graphport_native._build:availability"),
        compile=deferred("graphport_native._compile:compile_graph"),
        check_files=deferred("graphport_native._delivered:check_library"),
        open=deferred("graphport_native._runner:EngineRunner"),
        client_templates=Path(__file__).with_name("client"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="ziglang", summary="it compiles native libraries", distributions=("ziglang",)
    )
