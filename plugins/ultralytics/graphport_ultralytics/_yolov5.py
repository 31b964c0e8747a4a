"""The anchor-based head of the older YOLOv5 repository, which ultralytics does not have."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from ultralytics.utils import ops

from graphport_torch import reference_mode
from graphport_ultralytics import _steps as steps
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detector,
    DetectorTrace,
    Level,
    Selection,
    SizeRule,
)

if TYPE_CHECKING:
    from graphport_ultralytics._checkpoint import Checkpoint

_IOU_THRESHOLD, _MOST_DETECTIONS = 0.45, 1000
#: Where each of a level's maps lies among an anchor's values, in the order of ``Decoding.maps``.
_PARTS = {"scores": slice(5, None), "boxes": slice(0, 4), "factors": slice(4, 5)}


class AnchorHead(nn.Module):
    """A convolution for each level. Its parts come from the checkpoint."""

    m: Any
    #: [levels, anchors, 2]: width and height, in strides.
    anchors: Tensor
    stride: Tensor
    nc: int

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [layer(each) for layer, each in zip(self.m, features, strict=True)]


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    head, largest = checkpoint.head, int(checkpoint.head.stride.max())
    levels = [
        Level.model_validate(
            {name: f"{name}_{level}" for name in _PARTS}
            | {"stride": stride, "priors": [(stride / 2, stride / 2, *size) for size in sizes]}
        )
        for level, stride in enumerate(head.stride.int().tolist())
        for sizes in [(head.anchors[level] * stride).tolist()]
    ]
    detector = Detector(
        preprocess=steps.letterbox(checkpoint.size(multiple=largest), checkpoint.channels),
        size_rule=SizeRule(smallest=largest, multiple=largest),
        decoding=Decoding(levels=tuple(levels), classes=head.nc, coder="yolov5"),
        selection=Selection(
            score_threshold=steps.SCORE_THRESHOLD,
            admission=Admission(best_class_only=True),
            iou_threshold=_IOU_THRESHOLD,
            max_detections=_MOST_DETECTIONS,
            clip_to_image=True,
        ),
    )
    network = _Network(checkpoint.network)
    with reference_mode():  # which shows now if the layers do not fit each other
        network(torch.zeros(1, checkpoint.channels, largest, largest))
    return {
        "task": "detection",
        "network": network,
        "outputs": detector.decoding.maps,
        "description": detector.as_json(),
        "reference": partial(_trace, checkpoint.network, detector),
        "labels": checkpoint.labels(head.nc),
    }


class _Network(nn.Module):
    """With a convolution for each map, so that INT8 gives each a range of its own."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        head = model.model[-1]
        self.model = steps.with_head(model, forward=lambda features: features)
        channels = torch.arange(head.m[0].out_channels).reshape(head.anchors.shape[1], -1)
        self.ends: Any = nn.ModuleList(
            nn.ModuleList(_part(layer, channels[:, part].flatten()) for part in _PARTS.values())
            for layer in head.m
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = zip(self.ends, self.model(images), strict=True)
        return tuple(layer(features) for layers, features in levels for layer in layers)


def _part(layer: Any, channels: Tensor) -> nn.Module:
    part = nn.Conv2d(layer.in_channels, len(channels), 1)
    part.load_state_dict({name: each[channels] for name, each in layer.state_dict().items()})
    return part


@reference_mode()
def _trace(model: Any, detector: Detector, image: steps.Image, canvas: Canvas) -> DetectorTrace:
    tensor, head = steps.prepare(image, canvas, detector.preprocess), model.model[-1]
    maps, rows = {}, []
    for level, output in enumerate(model(tensor)):
        values = output[0].unflatten(0, (head.anchors.shape[1], -1))
        for name, part in _PARTS.items():
            maps[f"{name}_{level}"] = values[:, part].flatten(0, 1)[None].numpy()
        shares = values.permute(2, 3, 0, 1).sigmoid()  # [H, W, anchors, values]
        cells = torch.cartesian_prod(*map(torch.arange, shares.shape[:2])).flip(1)
        centres = shares[..., :2] * 2 - 0.5 + cells.reshape(*shares.shape[:2], 1, 2)
        sizes = (shares[..., 2:4] * 2) ** 2 * head.anchors[level]
        boxes = torch.cat([centres, sizes], 3) * head.stride[level]
        rows.append(torch.cat([boxes, shares[..., 5:] * shares[..., 4:5]], 3).flatten(0, 2))
    found, frame = torch.cat(rows)[None], steps.Frame(canvas.size, image.shape)
    return DetectorTrace(
        tensor.numpy(),
        maps,
        lambda rule: frame.detections(steps.suppress(found.mT, head.nc, rule)),
        {"boxes": ops.xywh2xyxy(found[..., :4]).numpy(), "scores": found[..., 4:].numpy()},
    )
