"""Declares the TensorRT backend, its NMS plugin pass, and mmdeploy's script."""

from collections.abc import Iterator

from graphport.plugin import Backend, Command, Conversion, Library, Pass, deferred, hookimpl
from graphport_tensorrt import _options as options

GRAPHPORT_API = 1


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="tensorrt",
        summary="engines for TensorRT 8.6, 10 and 11, and for TensorRT-RTX",
        options=(
            options.EngineOptions,
            options.BuildOptions,
            options.NameOptions,
            options.MachineOptions,
            options.TrustOptions,
            options.ReplayOptions,
        ),
        capabilities=deferred("graphport_tensorrt._backend:capabilities"),
        availability=deferred("graphport_tensorrt._backend:availability"),
        open=deferred("graphport_tensorrt._backend:open_runner"),
        compile=deferred("graphport_tensorrt._build:compile_engine"),
        prepare=deferred("graphport_tensorrt._trtexec:prepare"),
        needs_gpu=lambda request: True,
        read_config=deferred("graphport_tensorrt._deploy_config:read_for_deploy"),
        check_plan=deferred("graphport_tensorrt._profiles:require_bounds"),
        external_data=True,
    )


def _wants_efficient_nms(conversion: Conversion) -> bool:
    """A source bundle's choice holds only for a backend that takes plugins."""
    request = conversion.request
    if "*" not in conversion.capabilities.custom_domains:
        request = options.explicit(request)
    return bool(request.read(options.EngineOptions).efficient_nms)


@hookimpl
def graphport_passes() -> Iterator[Pass]:
    yield Pass(
        name="efficient-nms",
        summary="puts TensorRT's EfficientNMS_TRT plugin in the place of the standard NMS",
        applies=_wants_efficient_nms,
        run=deferred("graphport_tensorrt._efficient_nms:attach"),
        order=90,
        custom_domains=frozenset({"TRT"}),
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="onnx2tensorrt",
        summary="Build an engine from an ONNX file and a deploy config, as mmdeploy's script does.",
        run=deferred("graphport_tensorrt._command:run"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    for name, summary, extra in (
        ("tensorrt", "it builds and runs engines", "tensorrt-cu13"),
        ("tensorrt_rtx", "it builds engines for RTX cards, even without a GPU", "tensorrt-rtx"),
    ):
        builds = [f"{name}_cu{major}" for major in (11, 12, 13)]
        yield Library(name=name, summary=summary, distributions=tuple(builds), extra=extra)
