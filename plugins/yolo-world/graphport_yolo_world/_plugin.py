"""Declares the YOLO-World loader, the upstream tensor contracts and the yolo-world command."""

from collections.abc import Iterator

from graphport.plugin import Claim, Command, Contract, Loader, Source, deferred, hookimpl
from graphport_mmconfig import ConfigOptions
from graphport_torch.claims import checkpoint_keys
from graphport_vision import RuntimeTextOptions, TextOptions
from graphport_yolo_world._options import YoloWorldOptions

GRAPHPORT_API = 1


def _claim(source: Source) -> Claim:
    keys = checkpoint_keys(source)
    known = any(key.startswith("bbox_head.head_module.cls_contrasts.") for key in keys)
    return Claim.SPECIFIC if known else Claim.NONE


@hookimpl
def graphport_loaders() -> Iterator[Loader]:
    yield Loader(
        name="yolo-world",
        summary="checkpoints of YOLO-World open-vocabulary detectors",
        options=(ConfigOptions, TextOptions, RuntimeTextOptions, YoloWorldOptions),
        claim=_claim,
        load=deferred("graphport_yolo_world._loader:load"),
        context=deferred("graphport_torch:preserved_state"),
    )


@hookimpl
def graphport_contracts() -> Iterator[Contract]:
    for name, summary, attach, read in (
        ("maps", "logits and distances for each stride", "maps", "maps"),
        ("maps-nhwc", "the same with the channels last", "maps_nhwc", "maps_nhwc"),
        ("distances", "scores, and distances in strides", "distances", "distances"),
        ("boxes", "scores, and boxes in pixels", "boxes", "boxes"),
        ("nms", "num_dets, boxes, scores and labels", "standard", "detections"),
        ("tensorrt8", "the same from EfficientNMS_TRT", "efficient", "detections"),
        ("tensorrt7", "the same from BatchedNMSDynamic_TRT", "batched", "detections"),
    ):
        yield Contract(
            name=f"yolo-world-{name}",
            summary=summary,
            attach=deferred(f"graphport_yolo_world._contracts:attach_{attach}"),
            read=deferred(f"graphport_yolo_world._contracts:read_{read}"),
            custom_domains=frozenset({"TRT"} if name.startswith("tensorrt") else ()),
        )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="yolo-world",
        summary="Write a YOLO-World model as its deploy/export_onnx.py does.",
        run=deferred("graphport_yolo_world._command:run"),
    )
