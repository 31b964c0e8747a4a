"""Declares the SCRFD loaders, the upstream tensor contracts and the scrfd2onnx command."""

from collections.abc import Iterator
from importlib.util import find_spec

from graphport.plugin import (
    Claim,
    Command,
    Contract,
    Loader,
    RequestError,
    Source,
    UnavailableError,
    deferred,
    hookimpl,
    install_line,
)
from graphport_mmconfig import ConfigOptions
from graphport_scrfd._options import ClientOptions

GRAPHPORT_API = 1
# The largest official network takes 100 MB. Files far beyond that are not read to be told apart.
_LARGEST_FILE = 2**28
_ONNX_START = b"\x08"


def _claim_file(source: Source) -> Claim:
    path = source.path
    if path is None or not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        return Claim.NONE
    with path.open("rb") as file:
        if file.read(1) != _ONNX_START:
            return Claim.NONE
    from graphport.graphs import read_graph
    from graphport_scrfd._files.structure import recognise

    try:
        recognise(read_graph(path)[0])
    except RequestError:
        return Claim.NONE
    return Claim.SPECIFIC


def _claim_checkpoint(source: Source) -> Claim:
    if source.path is None:
        return Claim.NONE
    if find_spec("graphport_torch") is None:
        fix = install_line("scrfd")
        raise UnavailableError(f"Checkpoints need PyTorch: {fix}", fix)
    from graphport_torch.claims import checkpoint_keys

    keys = checkpoint_keys(source)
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
        options=(ConfigOptions, ClientOptions),
        claim=_claim_checkpoint,
        load=deferred("graphport_scrfd._loader:load"),
        context=deferred("graphport_torch:preserved_state"),
    )
    yield Loader(
        name="scrfd-onnx",
        summary="SCRFD's published ONNX files, such as det_500m.onnx",
        claim=_claim_file,
        load=deferred("graphport_scrfd._files.loader:load"),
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
