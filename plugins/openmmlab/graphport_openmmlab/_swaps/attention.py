"""Attention: the operators of CCNet and PSANet, and that of transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphport_openmmlab._swaps.sampling import positions

_MASKS = ("attn_mask", "key_padding_mask")


class CrissCross(nn.Module):
    """Each pixel attends to its row and its column."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = source.query_conv, source.key_conv, source.value_conv
        self.gamma = source.gamma

    def forward(self, x: Tensor) -> Tensor:
        # All three are [B, H, W, C]. With H and W exchanged, the code for rows serves columns.
        query, key, value = (f(x).permute(0, 2, 3, 1) for f in (self.query, self.key, self.value))
        in_row = query @ key.transpose(2, 3)
        in_column = query.transpose(1, 2) @ key.permute(0, 2, 3, 1)
        itself = positions(x, 2)[:, None] == positions(x, 2)  # its row already holds it
        in_column = in_column.masked_fill(itself, -torch.inf).transpose(1, 2)
        shares, width = torch.cat([in_row, in_column], 3).softmax(3), x.shape[3]
        from_row = shares[..., :width] @ value
        from_column = shares[..., width:].transpose(1, 2) @ value.transpose(1, 2)
        gathered: Tensor = self.gamma((from_row + from_column.transpose(1, 2)).permute(0, 3, 1, 2))
        return x + gathered


class RelativeToAbsolute(nn.Module):
    """PSAMask: from a channel for each displacement to a channel for each pixel."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.window = torch.tensor(source.mask_size).expand(2).tolist()
        self.collects = source.psa_type == "collect"

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        pixels = height * width
        # Displacements beyond the window land on a frame of zeros.
        framed = functional.pad(x.reshape(batch, *self.window, pixels), (0, 0, 1, 1, 1, 1))
        rows, columns = self._places(x, 0), self._places(x, 1)
        channel = rows[:, None, :, None] * (self.window[1] + 2) + columns[None, :, None, :]
        index = channel.reshape(pixels, pixels) * pixels + torch.arange(pixels)
        pairs = framed.flatten(1)[:, index if self.collects else index.t()]
        return pairs.reshape(batch, pixels, height, width)

    def _places(self, x: Tensor, side: int) -> Tensor:
        """[other, own]: where the other pixel lies in the framed window around a pixel."""
        steps, length = positions(x, 2 + side).float(), self.window[side]
        place: Tensor = steps[:, None] - steps + (length + 1) // 2
        return place.clamp(0, length + 1).long()


class Multihead(nn.MultiheadAttention):
    """torch's own is exported with the number of keys as a constant."""

    def __init__(self, source: nn.MultiheadAttention) -> None:
        vars(self).update(vars(source))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Any:
        extended = self.in_proj_weight is None or self.bias_k is not None or self.add_zero_attn
        given = {name: option for name, option in named.items() if option is not None}
        masks = {n: m for n, m in given.items() if n in _MASKS}
        if extended or more or len(masks) < len(given):
            return super().forward(query, key, value, *more, **named)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        query, key, value = map(
            self._heads, (query, key, value), self.in_proj_weight.chunk(3), biases
        )
        weights = query * self.head_dim**-0.5 @ key.transpose(2, 3)
        for name, hidden in masks.items():
            if name == "key_padding_mask":
                hidden = hidden[:, None, None]
            elif hidden.ndim == 3:  # a mask for each head of each image
                hidden = hidden.reshape(-1, self.num_heads, *hidden.shape[1:])
            added = hidden.is_floating_point()
            weights = weights + hidden if added else weights.masked_fill(hidden, -torch.inf)
        shares = weights.softmax(3)
        mixed = self.out_proj((shares @ value).transpose(1, 2).flatten(2))
        return mixed if self.batch_first else mixed.transpose(0, 1), shares.mean(1)

    def _heads(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Projected, as [B, heads, tokens, head_dim]."""
        x = functional.linear(tokens if self.batch_first else tokens.transpose(0, 1), weight, bias)
        return x.reshape(x.shape[0], -1, self.num_heads, self.head_dim).transpose(1, 2)


def unfused(source: Any) -> Any:
    """mmpretrain's attention calls a fused operator that torch 2.0 cannot export."""
    if source.scaled_dot_product_attention is functional.scaled_dot_product_attention:
        source.scaled_dot_product_attention = _attend
    return source


def uncopied_masks(source: Any) -> Any:
    """mmcv's layer deep-copies a lone mask, and a trace takes such a copy for a number."""

    def listed(layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if isinstance(mask := named.get("attn_masks"), Tensor):
            named = {**named, "attn_masks": [mask] * layer.num_attn}
        return arguments, named

    source.register_forward_pre_hook(listed, with_kwargs=True)
    return source


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
    weights = query * int(query.shape[-1]) ** -0.5 @ key.transpose(-2, -1)
    attended: Tensor = weights.softmax(-1) @ value
    return attended
