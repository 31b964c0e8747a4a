"""Declares the OpenVINO backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl
from graphport_openvino._options import DeviceOptions, FileOptions

GRAPHPORT_API = 1


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="openvino",
        summary="OpenVINO's IR files, for CPUs and Intel's GPUs",
        options=(DeviceOptions, FileOptions),
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "bf16", "int8"}),
            # Its kernels go on in float through bias and activation. Q/DQ in between splits them.
            float_bias=True,
        ),
        availability=deferred("graphport_openvino._device:availability"),
        compile=deferred("graphport_openvino._build:write_ir"),
        open=deferred("graphport_openvino._runner:IrRunner"),
        read_config=deferred("graphport_openvino._deploy_config:read_config"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="openvino",
        summary="it writes and runs IR files",
        distributions=("openvino",),
        load=deferred("graphport_openvino._library:import_openvino"),
    )
