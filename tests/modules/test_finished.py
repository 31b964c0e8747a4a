"""Modules that do their own NMS."""

import cv2
import pytest
import torch
from torch import nn
from torchvision.ops import nms

import graphport
from support import PHOTOS
from support.seeded import assert_same_detections

DESCRIBED = {"task": "detection", "preprocess": {"size": 64, "mean": 128, "std": 64}}


class Finished(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Conv2d(3, 7, 8, 8)

    def forward(self, images):
        rows = self.head(images)[0].flatten(1).T.sigmoid()
        boxes = torch.cat([rows[:, :2] * 40, rows[:, :2] * 40 + rows[:, 2:4] * 24], 1)
        scores, labels = rows[:, 4:].max(1)
        passing = torch.nonzero(scores > 0.55)[:, 0]
        kept = passing[nms(boxes[passing], scores[passing], 0.5)]
        return [{"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}]


@pytest.mark.parametrize(
    "exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.long)]
)
@torch.no_grad()
def test_its_detections_are_the_results(exporter, out):
    bundle = graphport.convert(
        Finished(), out, labels=["a", "b", "c"], exporter=exporter, **DESCRIBED
    )
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (64, 64))
    (wanted,) = Finished()(
        (torch.tensor(image[..., ::-1].copy()).permute(2, 0, 1)[None] - 128.0) / 64
    )
    found = graphport.load(bundle)(image)
    assert_same_detections(wanted["boxes"], wanted["scores"], wanted["labels"], found)


@pytest.mark.parametrize(
    ("labels", "message"), [(None, "how many classes"), (["a"], "label [12], which")]
)
def test_each_label_needs_a_name(labels, message, out):
    with pytest.raises(graphport.GraphportError, match=message):
        graphport.convert(Finished(), out, labels=labels, **DESCRIBED)
