"""A copy of a network, in which the modules that do not export have standard equivalents."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from graphport.plugin import RequestError
from graphport_openmmlab._swaps import attention, convolution, pooling, regions

_Swaps = Mapping[str, Callable[[Any], nn.Module]]
_DEFORMABLE_ATTENTION = "mmcv.ops.multi_scale_deform_attn.MultiScaleDeformableAttention"
_ROI_ALIGN, _EXTRACTORS = "mmcv.ops.roi_align.RoIAlign", "mmdet.models.roi_heads.roi_extractors"
_ROTATED_EXTRACTOR = "mmrotate.models.roi_heads.roi_extractors.rotate_single_level_roi_extractor"
#: It brought GridSample, and RoiAlign's half-pixel shift.
_SAMPLING_OPSET = 16


def _upsample(source: Any) -> nn.Module:
    """mmseg's own turns the size into a Python number, which a trace takes for a constant."""
    factor = source.scale_factor
    # Rounding the size down first is what mmseg does; it matters unless the factor is whole.
    recompute = bool(factor % 1) if factor else None
    return nn.Upsample(source.size, factor, source.mode, source.align_corners, recompute)


# By name, so that no codebase has to be imported for a network that does not use it.
_SWAPS: _Swaps = {
    "torch.nn.modules.pooling.AdaptiveAvgPool2d": pooling.average_pool,
    "torch.nn.modules.pooling.AdaptiveMaxPool2d": pooling.max_pool,
    "torch.nn.modules.activation.MultiheadAttention": attention.Multihead,
    "mmcv.ops.deform_conv.DeformConv2d": convolution.DeformableConv,
    "mmcv.ops.deform_conv.DeformConv2dPack": convolution.DeformableConvPack,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2d": convolution.DeformableConv,
    "mmcv.ops.modulated_deform_conv.ModulatedDeformConv2dPack": convolution.DeformableConvPack,
    _DEFORMABLE_ATTENTION: attention.DeformableAttention,
    _ROI_ALIGN: regions.RoiAlign,
    f"{_EXTRACTORS}.single_level_roi_extractor.SingleRoIExtractor": regions.SingleRoiExtractor,
    f"{_EXTRACTORS}.generic_roi_extractor.GenericRoIExtractor": regions.GenericRoiExtractor,
    "mmcv.ops.cc_attention.CrissCrossAttention": attention.CrissCross,
    "mmcv.ops.psa_mask.PSAMask": attention.PsaMask,
    "mmcv.cnn.bricks.conv2d_adaptive_padding.Conv2dAdaptivePadding": convolution.padded_convolution,
    "mmcv.cnn.bricks.transformer.AdaptivePadding": convolution.SamePadding,
    "mmcv.cnn.bricks.transformer.BaseTransformerLayer": attention.uncopied_masks,
    "mmdet.models.dense_heads.tood_head.TOODHead": convolution.exact_head,
    "mmdet.models.backbones.swin.ShiftWindowMSA": attention.ShiftedWindows,
    "mmpretrain.models.backbones.mixmim.MixMIMBlock": attention.with_dynamic_batch,
    "mmpretrain.models.utils.attention.MultiheadAttention": attention.unfused,
    "mmpretrain.models.utils.attention.ShiftWindowMSA": attention.with_dynamic_batch,
    "mmcv.ops.roi_align_rotated.RoIAlignRotated": regions.RotatedRoiAlign,
    f"{_ROTATED_EXTRACTOR}.RotatedSingleRoIExtractor": regions.RotatedRoiExtractor,
    "mmseg.models.decode_heads.apc_head.ACM": pooling.AdaptiveContext,
    "mmseg.models.decode_heads.dm_head.DCM": pooling.DynamicFilter,
    "mmseg.models.utils.wrappers.Upsample": _upsample,
}
_OPERATORS = "mmcv.ops."


def exportable(
    network: nn.Module, more: _Swaps | None = None, opset: int | None = None
) -> nn.Module:
    """Copy a network with exportable modules in place of the others. The weights are shared."""
    weights = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    swaps = {**_SWAPS, **(more or {})}
    if opset and opset < _SAMPLING_OPSET:
        swaps[_ROI_ALIGN] = regions.Opset11RoiAlign
        swaps[_DEFORMABLE_ATTENTION] = attention.Opset11DeformableAttention
    return _swapped(copy.deepcopy(network, weights), "network", swaps)


def _swapped(module: nn.Module, place: str, swaps: _Swaps) -> nn.Module:
    for name, child in module._modules.items():  # named_children() skips a child's second use
        if child is not None:
            setattr(module, name, _swapped(child, f"{place}.{name}", swaps))
    classes = {f"{cls.__module__}.{cls.__name__}": cls for cls in type(module).__mro__}
    # A subclass with a forward of its own computes something else than its parent's swap.
    computes = next(name for name, cls in classes.items() if "forward" in vars(cls))
    if computes in swaps:
        return swaps[computes](module).train(module.training)
    if any(name.startswith(_OPERATORS) for name in classes):
        known = sorted(name.rpartition(".")[2] for name in swaps if name.startswith(_OPERATORS))
        raise RequestError(
            f"{type(module).__name__} ({place}) is an mmcv operator that cannot be exported.",
            f"Use a model without it. These are supported: {', '.join(known)}.",
        )
    return module
