"""The reference splits large convolutions, and must still give what PyTorch gives."""

import pytest
import torch
from torch import nn

from graphport_torch import reference_mode


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "stride": 2},
        {"kernel_size": (5, 2), "stride": (3, 1), "padding": (2, 0), "bias": False},
        {"kernel_size": 3, "dilation": (40, 2), "padding": (40, 2)},
        {"kernel_size": 3, "padding": (70, 1)},  # whole bands lie in the padding
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": "same"},
        {"kernel_size": 3, "groups": 2},
    ],
    ids=str,
)
def test_a_large_convolution_gives_the_same(geometry):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(400, 2, **geometry), torch.randn(2, 400, 101, 103)
    with reference_mode():
        found = layer(images)
    assert nn.functional.conv2d is torch.conv2d
    torch.testing.assert_close(found, layer(images).detach(), atol=2e-5, rtol=0)
