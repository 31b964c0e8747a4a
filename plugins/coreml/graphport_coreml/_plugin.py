"""Declares the Core ML backend."""

from collections.abc import Iterator

from graphport.plugin import (
    Backend,
    Capabilities,
    ConvertOptions,
    Library,
    Plan,
    Request,
    RequestError,
    deferred,
    hookimpl,
)
from graphport_coreml._options import CoreMlOptions
from graphport_onnx import DYNAMIC_OPERATORS

GRAPHPORT_API = 1


_SNIPPET = """\
import coremltools

manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
tensors = next(each["tensors"] for each in manifest["backends"] if each["name"] == "coreml")
own = {each["name"]: each["backend_name"] for each in tensors}
model = coremltools.models.MLModel(str(folder / "coreml/model.mlpackage"))
# For each input:
results = model.predict({own[name]: each.astype("float32") for name, each in feeds.items()})
outputs = {name: results[own[name]] for name in names}
"""


def _capabilities(request: Request) -> Capabilities:
    """A range of batch sizes is there for those who ask. A fixed shape suits the Neural Engine."""
    batch = request.read(ConvertOptions).batch
    return Capabilities(
        precisions=frozenset({"fp32", "fp16"}),
        dynamic_shapes=bool(batch and not batch.fixed),
        unsupported_operators=DYNAMIC_OPERATORS,
    )


def _check_plan(plan: Plan, request: Request) -> None:
    batch = {spec.shape[0] for spec in plan.inputs} if plan.batch else set()
    if any(name not in batch or not axis.extent.high for name, axis in plan.axes.items()):
        raise RequestError(
            "For Core ML only the batch can vary, and only up to a limit.",
            "Give a fixed --size, and a --batch such as 1 or 1..8.",
        )


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="coreml",
        summary="an ML package, for iPhones, iPads and Macs",
        options=(CoreMlOptions,),
        capabilities=_capabilities,
        check_plan=_check_plan,
        availability=deferred("graphport_coreml._library:availability"),
        compile=deferred("graphport_coreml._compile:compile_graph"),
        map_tensors=deferred("graphport_coreml._runner:map_tensors"),
        open=deferred("graphport_coreml._runner:PackageRunner"),
        read_config=deferred("graphport_coreml._deploy_config:read_config"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="coremltools",
        summary="it converts for Core ML, and runs it on a Mac",
        distributions=("coremltools",),
        load=deferred("graphport_coreml._library:import_tools"),
        extra="coreml",
    )
