"""PyTorch's own convolution, with a buffer of a bounded size.

That kernel first copies each window of its input, which takes 2 GB in one layer of DeepLabV3+. Here
it gets a few rows at a time, so each value is still the same sum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

#: The values in a buffer, and the fewest windows with which the kernel is still efficient.
_MOST_VALUES, _FEWEST_WINDOWS = 2**22, 1024


def conv2d_in_bands(*arguments: Any, **named: Any) -> Tensor:
    """As ``torch.conv2d``. Only a call in the form of ``nn.Conv2d``'s is split."""
    match arguments:
        case (images, weight, bias, (int(), int()), (int(), int()), (int(), int()), 1) if (
            not named
            and type(images) is Tensor
            and not torch.overrides.has_torch_function((images, weight))
            and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
            and images.is_cpu
            and images.ndim == weight.ndim == 4
        ):
            if (result := _in_bands(images, weight, bias, *arguments[3:6])) is not None:
                return result
    return torch.conv2d(*arguments, **named)


def _in_bands(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> Tensor | None:
    """None where one call would do."""
    reach = [dilation[axis] * (weight.shape[2 + axis] - 1) + 1 for axis in (0, 1)]
    height, width = (
        (images.shape[2 + axis] + 2 * padding[axis] - reach[axis]) // stride[axis] + 1
        for axis in (0, 1)
    )
    windows = max(_MOST_VALUES // max(weight.shape[1:].numel(), 1), _FEWEST_WINDOWS)
    if reach == [1, 1] or width < 1 or height * width <= 2 * windows:
        return None
    rows, result = (
        max(windows // width, 1),
        images.new_empty(len(images), len(weight), height, width),
    )
    for top in range(0, height, rows):
        start = top * stride[0] - padding[0]
        end = start + (min(rows, height - top) - 1) * stride[0] + reach[0]
        band = images[:, :, max(start, 0) : max(end, 0)]
        above = min(max(-start, 0), end - start)
        band = torch.constant_pad_nd(band, (0, 0, above, end - start - above - band.shape[2]))
        result[:, :, top : top + rows] = torch.conv2d(
            band, weight, bias, stride, (0, padding[1]), dilation
        )
    return result
