"""The DETR family: a box and scores for each query, and no NMS."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.image_transforms import center_to_corners_format

from graphport.plugin import Request
from graphport_torch import reference_mode
from graphport_torch.queries import QueryChoice, corners
from graphport_transformers._pretrained import Pretrained
from graphport_transformers._processors import Pixels, Processing, processing
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Proposals,
    Rows,
    Selection,
    SelectionOptions,
)

#: Enough cells for the usual number of queries, where the size is free.
_TRIED_SIZE = (256, 256)


def detector(model: Pretrained, request: Request) -> dict[str, Any]:
    network, classes = model.network, len(model.labels)
    prepare = processing(model, "pixel_mask" in inspect.signature(network.forward).parameters)
    choice, size = QueryChoice(), _TRIED_SIZE if prepare.rule.varying else prepare.rule.size
    with reference_mode():
        _, queries, channels = choice.within(network, torch.zeros(1, 3, *size)).logits.shape
    sizes = prepare.sizes
    if choice.seen and prepare.rule.varying:
        sizes = sizes.model_copy(update={"smallest": _TRIED_SIZE[0]})
    usual = defaults(model.processor)
    most = min(usual.get("top_k") or queries, queries)
    request.read(SelectionOptions).require_nms_free(most)
    rows = Rows(proposals=Proposals(interact=True) if choice.seen else None)
    description = Detector(
        preprocess=prepare.rule,
        size_rule=sizes,
        decoding=Decoding(rows=rows, classes=classes),
        selection=Selection(
            score_threshold=usual["threshold"],
            admission=Admission(best_class_only=True) if channels > classes else None,
            iou_threshold=1,
            max_detections=most,
        ),
        image_sizes=prepare.pads,
    )
    return {
        "task": "detection",
        "network": _Network(network, classes),
        "outputs": rows.maps,
        "description": description,
        "reference": partial(_trace, model, prepare, rows.maps),
        "labels": model.labels,
    }


def defaults(processor: Any) -> dict[str, Any]:
    parameters = inspect.signature(processor.post_process_object_detection).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def _scores(logits: Tensor, classes: int) -> Tensor:
    """A softmax has a last class for no object."""
    return logits.softmax(2)[..., :-1] if logits.shape[2] > classes else logits.sigmoid()


class _Network(nn.Module):
    def __init__(self, model: Any, classes: int) -> None:
        super().__init__()
        self.model, self._classes = model, classes

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
        choice, masks = QueryChoice(), {}
        if sizes is not None:
            ones, limits = torch.ones_like(images[:, 0]), sizes.float()[..., None, None]
            rows, columns = ones[:, :, :1].cumsum(1), ones[:, :1].cumsum(2)
            masks["pixel_mask"] = ((rows <= limits[:, 0]) & (columns <= limits[:, 1])).long()
        outputs = choice.within(self.model, pixel_values=images, **masks)
        boxes = corners(outputs.pred_boxes, images, sizes)
        return boxes, _scores(outputs.logits, self._classes), *choice.seen


@reference_mode()
def _trace(
    model: Pretrained,
    prepare: Processing,
    names: tuple[str, ...],
    image: Pixels,
    canvas: Canvas,
    chosen: NDArray[Any] | None = None,
) -> DetectorTrace:
    inputs, choice = prepare(image, canvas), QueryChoice(chosen)
    outputs = choice.within(model.network, **inputs)
    height, width = canvas.size
    if (mask := inputs.get("pixel_mask")) is not None:
        height, width = int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
    boxes = placed(outputs.pred_boxes, height, width)
    shown = (boxes, _scores(outputs.logits, len(model.labels)), *choice.seen)
    return DetectorTrace(
        inputs["pixel_values"].numpy(),
        {name: each.numpy() for name, each in zip(names, shown, strict=True)},
        partial(select, model.processor, outputs, image.shape[:2]),
        replay=partial(_trace, model, prepare, names, image, canvas) if choice.seen else None,
    )


def placed(boxes: Tensor, height: int, width: int) -> Any:
    return center_to_corners_format(boxes) * torch.tensor([width, height] * 2)


def select(processor: Any, outputs: Any, size: tuple[int, ...], rule: Selection) -> Detections:
    """The processor's own results, best first."""
    (found,) = processor.post_process_object_detection(outputs, rule.score_threshold, [size])
    best = found["scores"].argsort(descending=True, stable=True)[: rule.max_detections]
    boxes, scores, labels = (found[name][best].numpy() for name in ("boxes", "scores", "labels"))
    return Detections(boxes, scores, labels.astype("int32"))
