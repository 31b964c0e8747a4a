"""Declares the RKNN backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, deferred, hookimpl
from graphport_rknn._options import RknnOptions, ToolkitOptions

GRAPHPORT_API = 1

#: Those that graphport's own steps use. The toolkit names any other that it lacks.
_LACKING = ("If", "Loop", "NonMaxSuppression", "NonZero", "RoiAlign", "TopK")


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
            unsupported_operators=frozenset(_LACKING),
            full_range_int8=True,
            int8_silu=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_rknn._toolkit:availability"),
        compile=deferred("graphport_rknn._compile:compile_graph"),
        open=deferred("graphport_rknn._runner:RknnRunner"),
        read_config=deferred("graphport_rknn._deploy_config:read_config"),
    )
