"""RT-DETR, whose decoder works on the cells that its encoder scores best."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from ultralytics.utils import ops

from graphport.plugin import Request
from graphport_torch import reference_mode
from graphport_torch.queries import QueryChoice, corners
from graphport_ultralytics import _steps as steps
from graphport_ultralytics._checkpoint import Checkpoint
from graphport_vision import (
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Proposals,
    Rows,
    Selection,
    SelectionOptions,
    SizeRule,
)

_STRIDE = 32


def describe(checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    head, size = checkpoint.head, checkpoint.size(multiple=_STRIDE)
    request.read(SelectionOptions).require_nms_free(head.num_queries)
    detector = Detector(
        preprocess=steps.letterbox(size, checkpoint.channels, stretch=True),
        size_rule=SizeRule(smallest=2 * _STRIDE, multiple=_STRIDE, one_size=True),
        decoding=Decoding(rows=Rows(proposals=Proposals(interact=True)), classes=head.nc),
        selection=Selection(
            score_threshold=steps.SCORE_THRESHOLD,
            iou_threshold=1,
            max_detections=min(steps.MOST_DETECTIONS, head.num_queries),
        ),
    )
    network = _Network(checkpoint.network)
    with reference_mode():  # which shows now if the layers do not fit each other
        network(torch.zeros(1, checkpoint.channels, 2 * _STRIDE, 2 * _STRIDE))
    return {
        "task": "detection",
        "network": network,
        "outputs": detector.decoding.maps,
        "description": detector.as_json(),
        "reference": partial(_trace, checkpoint.network, detector),
        "labels": checkpoint.labels(head.nc),
    }


def _queries(model: Any, images: Tensor, choice: QueryChoice) -> tuple[Tensor, Tensor]:
    """Each one's box, as centre and size from 0 to 1, and its scores."""
    whole = steps.with_head(model, postprocess=lambda *both: both, export=False, shapes=[])
    boxes, scores = choice.within(whole, images)[0]
    return boxes, scores


class _Network(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        choice = QueryChoice()
        boxes, scores = _queries(self.model, images, choice)
        return corners(boxes, images), scores, *choice.seen


@reference_mode()
def _trace(
    model: Any,
    detector: Detector,
    image: steps.Image,
    canvas: Canvas,
    chosen: NDArray[Any] | None = None,
) -> DetectorTrace:
    tensor, choice = steps.prepare(image, canvas, detector.preprocess), QueryChoice(chosen)
    boxes, scores = _queries(model, tensor, choice)

    def placed(shares: Tensor, size: tuple[int, ...]) -> Any:
        return ops.xywh2xyxy(shares) * torch.tensor(size[1::-1] * 2)

    def select(rule: Selection) -> Detections:
        (rows,) = model.model[-1].postprocess(boxes, scores)
        rows = rows[rows[:, 4] > rule.score_threshold][: rule.max_detections]
        return steps.Frame(canvas.size, image.shape).detections(
            rows, placed(rows[:, :4], image.shape)
        )

    shown = zip(
        detector.decoding.maps, (placed(boxes, canvas.size), scores, *choice.seen), strict=True
    )
    maps = {name: each.numpy() for name, each in shown}
    again = partial(_trace, model, detector, image, canvas)
    return DetectorTrace(tensor.numpy(), maps, select, replay=again)
