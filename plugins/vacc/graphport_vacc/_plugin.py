"""Declares the backend for Vastai's cards."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, Request, deferred, hookimpl
from graphport_vacc._options import CompilerOptions, QuantizerOptions

GRAPHPORT_API = 1


def _capabilities(request: Request) -> Capabilities:
    return Capabilities(
        precisions=frozenset({"fp16", "int8"}),
        dynamic_shapes=False,
        usual_opset=11,  # that of most of the vendor's own examples
        postprocessing=request.read(CompilerOptions).vacc_postprocessing,
        quantizes=True,
    )


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="vacc",
        summary="Vastai's cards, through the vendor's vamc compiler; compiled, never run",
        options=(CompilerOptions, QuantizerOptions),
        capabilities=_capabilities,
        availability=deferred("graphport_vacc._backend:availability"),
        compile=deferred("graphport_vacc._backend:compile_model"),
        prepare=deferred("graphport_vacc._backend:prepare"),
        open=deferred("graphport_vacc._backend:refuse_to_run"),
        read_config=deferred("graphport_vacc._deploy_config:read_config"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="yaml", summary="it writes vamc's config", distributions=("pyyaml",))
