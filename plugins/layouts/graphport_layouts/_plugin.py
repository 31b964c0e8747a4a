"""Declares the loader that makes an ONNX file take images."""

from collections.abc import Iterator

from graphport.plugin import Claim, Loader, Request, Source, deferred, find_record, hookimpl
from graphport_layouts._options import LayoutOptions
from graphport_vision import TaskOptions

GRAPHPORT_API = 1
_FLAGS = {*TaskOptions.model_fields, *LayoutOptions.model_fields}


def _is_onnx(source: Source) -> bool:
    return bool(source.path and find_record(Loader, "onnx").claim(source))


def _claim(source: Source) -> Claim:
    if not (source.path and _is_onnx(source)):
        return Claim.NONE
    from graphport_layouts import _mmdeploy, _ultralytics

    described = _ultralytics.describes(source.path) or _mmdeploy.describes(source.path)
    return Claim.SPECIFIC if described else Claim.NONE


def _claim_with(source: Source, request: Request) -> Claim:
    return Claim.SPECIFIC if _FLAGS & request.given.keys() and _is_onnx(source) else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="onnx-images",
        summary="ONNX files from ultralytics or mmdeploy, or with --task and --preprocess",
        options=(TaskOptions, LayoutOptions),
        claim=_claim,
        claim_with=_claim_with,
        load=deferred("graphport_layouts._loader:load"),
    )
