"""The network as it is exported: texts folded in where that is exact, and no Einsum.

It is a copy with modules swapped, so verification holds each rewrite to the trained form.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from graphport_torch.pooling import AdaptiveMaxPool
from graphport_yolo_world._network import Contrast, TextAttention, YoloWorld

_SMALLEST_LENGTH = 1e-12


def _length(x: Tensor, axis: int) -> Tensor:
    return (x * x).sum(axis, keepdim=True).sqrt().clamp(min=_SMALLEST_LENGTH)


def _pointwise(weight: Tensor, bias: Tensor | None, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1] * groups, len(weight), 1, groups=groups, bias=False)
    conv.weight = nn.Parameter(weight.float()[..., None, None])
    conv.bias = None if bias is None else nn.Parameter(bias.float())
    return conv


class _Attention(nn.Module):
    """With guides that are known now, a grouped convolution; otherwise a product of matrices."""

    def __init__(self, trained: TextAttention, guides: Tensor | None) -> None:
        super().__init__()
        self.trained = trained
        self.known = None
        if guides is not None:
            by_head = guides[0].transpose(0, 1).flatten(0, 1)
            self.known = _pointwise(by_head, None, groups=trained.heads)

    def forward(self, x: Tensor, texts: Tensor) -> Tensor:
        trained, heads, width = self.trained, self.trained.heads, self.trained.head_width
        batch, _, height, across = x.shape
        pixels = trained.embed_conv(x)
        if self.known is not None:
            fits = self.known(pixels).reshape(batch, heads, self.known.out_channels // heads, -1)
        else:
            guides = trained.guide_fc(texts).reshape(batch, -1, heads, width).transpose(1, 2)
            fits = guides @ pixels.reshape(batch, heads, width, -1)
        gate = (fits.amax(2, keepdim=True) / width**0.5 + trained.bias[:, None, None]).sigmoid()
        if trained.scale is not None:
            gate = gate * trained.scale
        channels = trained.project_conv.conv.out_channels
        gated: Tensor = trained.project_conv(x).reshape(batch, heads, channels // heads, -1) * gate
        return gated.reshape(batch, channels, height, across)


class _Logits(nn.Module):
    """A class branch's last convolution together with its contrast.

    With batch normalisation they are one affine map, so the wide embedding is never computed.
    """

    weight: Tensor
    shift: Tensor

    def __init__(self, last: nn.Conv2d, contrast: Contrast, texts: Tensor | None) -> None:
        super().__init__()
        assert last.bias is not None
        self.embed = last if contrast.kind == "l2" else None
        weight, shift = last.weight.flatten(1).double(), last.bias.double()
        if self.embed is None:
            norm: Any = contrast.norm
            gain = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
            weight, shift = weight * gain[:, None], (shift - norm.running_mean) * gain + norm.bias
        self.known = None
        if contrast.kind == "folded":
            assert contrast.conv.bias is not None
            rows = contrast.conv.weight.flatten(1).double()
            self.known = _pointwise(rows @ weight, rows @ shift + contrast.conv.bias)
            return
        self.gain, self.bias = float(contrast.logit_scale.exp()), float(contrast.bias)
        self.register_buffer("weight", weight.float())
        self.register_buffer("shift", shift.float()[:, None])
        if texts is not None:
            rows = (texts[0] / _length(texts[0], 1)).double() * self.gain
            folded = (rows, None) if self.embed else (rows @ weight, rows @ shift + self.bias)
            self.known = _pointwise(*folded)

    def forward(self, hidden: Tensor, texts: Tensor) -> Tensor:
        pixels = hidden if self.embed is None else self.embed(hidden)
        logits: Tensor
        if self.known is not None:
            logits = self.known(pixels)
        else:
            rows = texts / _length(texts, 2) * self.gain
            if self.embed is None:
                logits = rows @ self.weight @ pixels.flatten(2) + (rows @ self.shift + self.bias)
            else:
                logits = rows @ pixels.flatten(2)
            logits = logits.reshape(pixels.shape[0], -1, *pixels.shape[2:])
        return logits if self.embed is None else logits / _length(pixels, 1) + self.bias


class Deployed(nn.Module):
    """Takes the images, and their text features too if ``texts`` is None and the model has none."""

    texts: Tensor | None

    @torch.no_grad()
    def __init__(self, trained: YoloWorld, texts: Tensor | None) -> None:
        super().__init__()
        self.reparameterized = trained.architecture.contrast == "folded"
        self.network = copy.deepcopy(trained)
        self.register_buffer("texts", texts)
        adapted = None if texts is None else trained.adapted(texts)

        neck: Any = self.network.neck
        for block in (*neck.top_down_layers, *neck.bottom_up_layers):
            if isinstance(attention := block.attn_block, TextAttention):
                # In v1 the way up sees texts that the image has changed.
                enhanced = neck.text_enhancer is not None and block in neck.bottom_up_layers
                known = attention.folded or (adapted is not None and not enhanced)
                guides = attention.guides(adapted) if known else None
                block.attn_block = _Attention(attention, guides)
        if neck.text_enhancer is not None:
            neck.text_enhancer.pool = AdaptiveMaxPool(neck.text_enhancer.cells)

        head: Any = self.network.bbox_head["head_module"]
        for level, branch in enumerate(head.cls_preds):
            head.cls_contrasts[level] = _Logits(branch[2], head.cls_contrasts[level], adapted)
            branch[2] = nn.Identity()

    def forward(self, images: Tensor, texts: Tensor | None = None) -> tuple[Tensor, ...]:
        maps: tuple[Tensor, ...] = self.network(images, self.texts if texts is None else texts)
        return maps
