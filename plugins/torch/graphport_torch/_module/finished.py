"""A module that does its own NMS, and returns boxes, scores and labels for one image."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from graphport.plugin import ConvertOptions, Extent, Request, RequestError, SourceOptions
from graphport_torch._module.flat import Flat, FlatModule
from graphport_torch.tensors import one_hot
from graphport_vision import Decoding, Rows, Selection, SelectionOptions

_USUAL_ROWS = 300


def finished_detector(
    flat: FlatModule, request: Request
) -> tuple[Flat, dict[str, Any], int] | None:
    """Its network with a fixed number of rows, the keys of its description, and its classes."""
    outputs = list(flat.outputs.values())
    kinds = [(each.ndim, each.is_floating_point()) for each in outputs]
    wanted = [(1, True), (1, False), (2, True)]  # scores, labels and boxes
    if sorted(kinds) != sorted(wanted) or outputs[kinds.index(wanted[2])].shape[1] != 4:
        return None
    if request.read(ConvertOptions).batch not in (None, Extent(1, 1)):
        raise RequestError("The module returns the detections of one image.", "Leave batch out.")
    if not (classes := len(request.read(SourceOptions).class_names())):
        raise RequestError(
            "The module returns labels, which do not show how many classes it has.",
            "Give labels, with a name for each number from 0 up.",
        )
    rows = request.read(SelectionOptions).max_detections or _USUAL_ROWS
    keys = {
        "decoding": Decoding(rows=Rows(finished_at=1), classes=classes),
        "selection": Selection(score_threshold=0, iou_threshold=1, max_detections=rows),
    }
    return _Finished(flat.network, list(map(kinds.index, wanted)), classes, rows), keys, classes


class _Finished(Flat):
    def __init__(self, flat: Flat, places: list[int], classes: int, rows: int) -> None:
        super().__init__(flat.module, flat.call)
        self._places, self._classes, self._rows = places, classes, rows
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = super().forward(*tensors)
        scores, labels, boxes = (outputs[place] for place in self._places)
        try:  # a label without a name would lose its detection; in the graph this is an error too
            known = labels.new_ones(self._classes)[labels]
        except IndexError:
            raise RequestError(
                f"The module gives the label {int(labels.max())}, which has no name.",
                "Give labels, with a name for each number from 0 up.",
            ) from None
        table = torch.cat([boxes, (scores * known)[:, None], labels[:, None].float()], 1)
        table = torch.cat([table, torch.zeros(self._rows, 6)])
        rows = table[table[:, 4].topk(self._rows)[1]][None]
        return rows[..., :4], one_hot(rows[..., 5].long(), self._classes) * rows[..., 4:5]
