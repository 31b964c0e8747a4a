"""Declares the OpenMMLab loader, and mmdeploy's commands with their contract."""

from collections.abc import Iterator

from graphport.plugin import Claim, Command, Contract, Library, Loader, Source, deferred, hookimpl
from graphport_mmconfig import ConfigOptions
from graphport_openmmlab._index import is_model_name
from graphport_openmmlab._options import ResizeOptions, ValidationOptions
from graphport_openmmlab._stack import libraries
from graphport_openmmlab._stack.lazy_imports import LAZY_IMPORTS
from graphport_torch.claims import checkpoint_keys

GRAPHPORT_API = 1
GRAPHPORT_LAZY_IMPORTS = LAZY_IMPORTS


def _claim(source: Source) -> Claim:
    if source.path is None:
        return Claim.SPECIFIC if is_model_name(source.text) else Claim.NONE
    keys = checkpoint_keys(source)
    parts = ("backbone.", "generator.", "det_model.backbone.", "wrapped_model.backbone.")
    return Claim.GENERIC if any(key.startswith(parts) for key in keys) else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="openmmlab",
        summary="checkpoints of OpenMMLab's codebases, or a name such as mmdet:NAME",
        options=(ConfigOptions, ResizeOptions, ValidationOptions),
        claim=_claim,
        load=deferred("graphport_openmmlab._loader:load"),
        context=deferred("graphport_openmmlab._stack.isolation:isolated"),
    )


@hookimpl
def graphport_contracts() -> Iterator[Contract]:
    yield Contract(
        name="mmdeploy",
        summary="input, and dets and labels or output",
        attach=deferred("graphport_openmmlab._deploy.contracts:attach"),
        read=deferred("graphport_openmmlab._deploy.contracts:read"),
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="deploy",
        summary="Convert a model by a deploy config, as mmdeploy's tools/deploy.py does.",
        run=deferred("graphport_openmmlab._deploy.command:run"),
    )
    yield Command(
        name="onnx2vacc-quant-dataset",
        summary="Write calib_data.h5, as mmdeploy's tools/onnx2vacc_quant_dataset.py does.",
        run=deferred("graphport_openmmlab._deploy.quant_dataset:run"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    return libraries()
