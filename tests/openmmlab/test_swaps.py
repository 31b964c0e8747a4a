"""Each swap, exported at one shape and run at others, against the module that it replaces."""

import inspect
import io

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from graphport.plugin import RequestError
from graphport_openmmlab._stack import import_codebase
from graphport_openmmlab._swaps import exportable
from graphport_openmmlab._swaps.norms import FOR_LARGE_MAPS

pytestmark = pytest.mark.filterwarnings("ignore")

import_codebase("mmseg")
from mmcv import ops  # noqa: E402
from mmcv.cnn.bricks.transformer import BaseTransformerLayer  # noqa: E402
from mmseg.models.decode_heads.apc_head import ACM  # noqa: E402
from mmseg.models.decode_heads.dm_head import DCM  # noqa: E402
from mmseg.models.utils import Upsample  # noqa: E402

CHANNELS = 8


class Steered(nn.Module):
    """Gives a deformable convolution its offsets, and its mask if it takes one."""

    def __init__(self, conv, **geometry):
        super().__init__()
        taps = conv.deform_groups * conv.kernel_size[0] * conv.kernel_size[1]
        widths = (2 * taps, taps) if isinstance(conv, ops.ModulatedDeformConv2d) else (2 * taps,)
        self.conv = conv
        self.steering = nn.ModuleList(
            nn.Conv2d(CHANNELS, width, conv.kernel_size, **geometry) for width in widths
        )

    def forward(self, x):
        return self.conv(x, *(each(x) for each in self.steering))


def steered(kind, kernel, deform_groups=1, groups=1, **geometry):
    conv = kind(CHANNELS, 6, kernel, groups=groups, deform_groups=deform_groups, **geometry)
    return Steered(conv, **geometry)


class Attending(nn.Module):
    """Each pixel attends to those of the first row."""

    def __init__(self, batch_first):
        super().__init__()
        self.attention = nn.MultiheadAttention(CHANNELS, 2, batch_first=batch_first)
        self.order = (0, 2, 1) if batch_first else (2, 0, 1)

    def forward(self, x):
        pixels, row = x.flatten(2).permute(self.order), x[:, :, 0].permute(self.order)
        return self.attention(pixels, row, -row)[0]


class Masked(nn.Module):
    """No pixel attends to itself."""

    def __init__(self):
        super().__init__()
        attention = {"type": "MultiheadAttention", "embed_dims": CHANNELS, "num_heads": 2}
        self.layer = BaseTransformerLayer(attention, operation_order=("self_attn", "norm"))

    def forward(self, x):
        pixels = x.flatten(2).permute(2, 0, 1)
        places = torch.arange(pixels.shape[0])
        return self.layer(pixels, attn_masks=(places[:, None] == places) * -1e4)


LAYERS = {"conv_cfg": None, "norm_cfg": {"type": "BN"}, "act_cfg": {"type": "ReLU"}}
UNEVEN = {"stride": (2, 1), "padding": (2, 1), "dilation": (2, 1), "groups": 2, "deform_groups": 4}
MODULES = {
    "deform": lambda: steered(ops.DeformConv2d, 3, padding=1),
    "deform-uneven": lambda: steered(ops.DeformConv2d, (3, 2), **UNEVEN),
    "deform-pack": lambda: ops.DeformConv2dPack(CHANNELS, 6, 3, **UNEVEN),
    "modulated": lambda: steered(ops.ModulatedDeformConv2d, (3, 2), **UNEVEN),
    "modulated-pack": lambda: ops.ModulatedDeformConv2dPack(CHANNELS, 6, 3, 2, 1, deform_groups=2),
    "average": lambda: nn.AdaptiveAvgPool2d(6),
    "average-rows": lambda: nn.AdaptiveAvgPool2d((3, None)),
    "max": lambda: nn.AdaptiveMaxPool2d((3, 5)),
    "max-global": lambda: nn.AdaptiveMaxPool2d(1),
    "context": lambda: ACM(3, True, CHANNELS, 4, **LAYERS),
    "filter-odd": lambda: DCM(3, False, CHANNELS, 4, **LAYERS),
    "filter-even": lambda: DCM(2, True, CHANNELS, 4, **LAYERS | {"norm_cfg": None}),
    "upsample": lambda: Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    "upsample-uneven": lambda: Upsample(scale_factor=1.5, mode="bilinear", align_corners=False),
    "multihead": lambda: Attending(batch_first=False),
    "multihead-batch-first": lambda: Attending(batch_first=True),
    "added-mask": Masked,
    "criss-cross": lambda: ops.CrissCrossAttention(CHANNELS),
    "psa-collect": lambda: nn.Sequential(
        nn.Conv2d(CHANNELS, 20, 1), ops.PSAMask("collect", (5, 4))
    ),
    "psa-spread": lambda: nn.Sequential(nn.Conv2d(CHANNELS, 49, 1), ops.PSAMask("distribute", 7)),
}


def exported(network, example):
    file = io.BytesIO()
    older = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(
        network, example, file, input_names=["x"], dynamic_axes=axes, opset_version=11, **older
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.getvalue(), options)


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_a_swap_equals_its_source_at_other_shapes(name):
    torch.manual_seed(0)
    source = MODULES[name]().eval()
    for weight in source.parameters():
        weight.normal_(std=0.4)  # offsets of several pixels, many of which leave the map
    session = exported(exportable(source), torch.randn(2, CHANNELS, 12, 12))
    for batch, height, width in ((1, 12, 12), (3, 7, 13), (2, 4, 3)):
        x = torch.randn(batch, CHANNELS, height, width)
        (actual,) = session.run(None, {"x": x.numpy()})
        np.testing.assert_allclose(actual, source(x).numpy(), rtol=0, atol=1e-4)


def test_the_source_is_left_alone_and_lends_its_weights():
    pool = nn.AdaptiveAvgPool2d(3)
    source = nn.Sequential(nn.Conv2d(1, 1, 1), pool, pool)
    copy = exportable(source)
    assert source[1] is pool
    assert not any(isinstance(module, nn.AdaptiveAvgPool2d) for module in copy)
    assert copy[0] is not source[0]
    assert copy[0].weight is source[0].weight


class Doubled(ops.DeformConv2dPack):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "module", [ops.CornerPool("top"), Doubled(1, 1, 3)], ids=["op", "subclass"]
)
def test_an_operator_without_a_swap_is_refused_by_name(module):
    with pytest.raises(RequestError, match=rf"{type(module).__name__} \(network.neck\)") as caught:
        exportable(nn.ModuleDict({"neck": module}))
    assert "ModulatedDeformConv2d" in caught.value.fix


@torch.no_grad()
def test_group_norm_keeps_its_precision_on_a_large_and_nearly_even_map():
    torch.manual_seed(0)
    source = nn.GroupNorm(2, CHANNELS).eval()
    source.weight.normal_()
    source.bias.normal_()
    session = exported(exportable(source, FOR_LARGE_MAPS), torch.randn(2, CHANNELS, 12, 12))
    x = (torch.randn(1, CHANNELS, 1, 1) + 3).repeat(1, 1, 200, 336)
    (actual,) = session.run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, source.double()(x.double()), rtol=0, atol=2e-5)
