"""The steps of Oriented R-CNN that are written anew, against mmrotate's own."""

import numpy as np
import pytest
import torch
from torch import nn

import graphport
from graphport_openmmlab._detectors.two_stage.oriented import rotated_proposals
from graphport_openmmlab._stack import import_codebase
from graphport_openmmlab._swaps import exportable
from support.running import run_onnx

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def models():
    return import_codebase("mmrotate").models


def test_proposals_are_opencvs_also_where_they_are_exactly_upright(models):
    torch.manual_seed(0)
    coder = models.MidpointOffsetCoder(angle_version="le90")
    corners = torch.rand(400, 2) * 500
    anchors = torch.cat([corners, corners + 20 + torch.rand(400, 2) * 100], 1)
    deltas = torch.randn(400, 6) * 0.4
    deltas[:100, 4:] = 1  # trained models often reach this limit
    wanted = coder.decode(anchors, deltas).tensor
    solid = wanted[:, 3] > 1
    assert (wanted[solid, 4] == -np.pi / 2).any()
    given = rotated_proposals(coder, anchors[None], deltas[None])[0]
    np.testing.assert_allclose(given[solid], wanted[solid], atol=2e-3)
    assert (given[~solid, 3] < 1.01).all()


class Pooling(nn.Module):
    def __init__(self, extractor, boxes):
        super().__init__()
        self.extractor, self.boxes = extractor, boxes

    def forward(self, x):
        images = torch.arange(x.shape[0]).float()[:, None, None].expand(-1, len(self.boxes), 1)
        rois = torch.cat([images, self.boxes + 0 * images], 2).flatten(0, 1)
        pooled = self.extractor([x, x[..., ::2, ::2] * 2, x[..., ::4, ::4] * 3], rois)
        return pooled.reshape(x.shape[0], -1, 3, 3, 2)


@pytest.mark.parametrize("clockwise", [True, False])
def test_pooling_takes_each_box_from_its_level_also_over_the_edge(clockwise, models, out):
    torch.manual_seed(0)
    layer = {"type": "RoIAlignRotated", "out_size": (3, 2), "sample_num": 2, "clockwise": clockwise}
    extractor = models.RotatedSingleRoIExtractor(layer, 3, [4, 8, 16], finest_scale=12)
    source = Pooling(extractor, torch.rand(60, 5) * torch.tensor([100, 100, 90, 60, 3])).eval()
    options = {"size": "dynamic", "batch": "dynamic", "opset": 11, "verify": False}
    bundle = graphport.convert(
        exportable(source), out, example_inputs=torch.rand(2, 3, 24, 24), **options
    )
    for shape in ((1, 3, 21, 30), (3, 3, 12, 9)):
        x = torch.randn(shape)
        (pooled,) = run_onnx(bundle.model, x.numpy()).values()
        np.testing.assert_allclose(pooled, source(x), atol=1e-4)
