"""Declares the OpenVINO backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, Request, deferred, hookimpl
from graphport_openvino._options import DeviceOptions, FileOptions

GRAPHPORT_API = 1

_SNIPPET = """\
sys.modules["openvino_telemetry"] = None  # or OpenVINO reports that it was imported
import openvino

# Without the hint, OpenVINO lowers the precision by itself on some CPUs.
settings = {"EXECUTION_MODE_HINT": "ACCURACY"}
model = openvino.Core().compile_model(folder / "openvino/model.xml", "CPU", settings)
# For each input:
outputs = dict(zip(names, model([feeds[name] for name in input_names]).values()))
"""


def _needs_gpu(request: Request) -> bool:
    return "GPU" in (request.read(DeviceOptions).openvino_device or "").upper()


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="openvino",
        summary="OpenVINO's IR files, for CPUs and Intel's GPUs",
        options=(DeviceOptions, FileOptions),
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "bf16", "int8"}),
            layers_in_loops=True,
            # Its kernels go on in float through bias and activation. Q/DQ in between splits them.
            float_bias=True,
        ),
        availability=deferred("graphport_openvino._device:availability"),
        compile=deferred("graphport_openvino._build:write_ir"),
        open=deferred("graphport_openvino._runner:IrRunner"),
        needs_gpu=_needs_gpu,
        snippet=_SNIPPET,
        external_data=True,
        read_config=deferred("graphport_openvino._deploy_config:read_config"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="openvino",
        summary="it writes and runs IR files",
        distributions=("openvino",),
        load=deferred("graphport_openvino._device:import_openvino"),
    )
