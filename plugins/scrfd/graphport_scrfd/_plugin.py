"""Declares the SCRFD loader, the upstream tensor contracts and the scrfd2onnx command."""

from collections.abc import Iterator

from graphport.plugin import Claim, Command, Contract, Loader, Source, deferred, hookimpl
from graphport_mmconfig import ConfigOptions
from graphport_torch import is_checkpoint, read_checkpoint

GRAPHPORT_API = 1


def _claim(source: Source) -> Claim:
    if source.path is None or not is_checkpoint(source.path):
        return Claim.NONE
    keys = read_checkpoint(source.path).shapes
    return (
        Claim.SPECIFIC
        if any(key.startswith("bbox_head.stride_cls.") for key in keys)
        else Claim.NONE
    )


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="scrfd",
        summary="checkpoints of SCRFD face and person detectors",
        options=(ConfigOptions,),
        claim=_claim,
        load=deferred("graphport_scrfd._loader:load"),
    )


@hookimpl
def graphport_contracts() -> Iterator[Contract]:
    for name, summary, attach in (
        ("scrfd", "a score, box and keypoint tensor for each stride", "attach_batched"),
        ("scrfd-rank2", "the same with no batch axis, for older insightface", "attach_unbatched"),
    ):
        yield Contract(
            name=name,
            summary=summary,
            inputs={"images": "input.1"},
            attach=deferred(f"graphport_scrfd._contract:{attach}"),
            read=deferred("graphport_scrfd._contract:read"),
        )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="scrfd2onnx",
        summary="Write an SCRFD model for insightface, as SCRFD's tools/scrfd2onnx.py does.",
        run=deferred("graphport_scrfd._command:run"),
    )
