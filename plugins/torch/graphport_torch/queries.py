"""For detection transformers: their boxes, and their choice of queries among the cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = ["QueryChoice", "corners"]


def corners(boxes: Tensor, images: Tensor, sizes: Tensor | None = None) -> Tensor:
    """Boxes as x1, y1, x2, y2 in the input's pixels.

    Args:
        boxes: [B, N, 4]: centre and size, as shares of the image.
        images: The network's input.
        sizes: [B, 2]: the height and width of each image, if the rest of the input is padding.
    """
    if sizes is None:
        # From the pixels, so that it follows a dynamic size under either exporter.
        ones = torch.ones_like(images[:, 0])
        sizes = torch.stack([ones[:, :, 0].sum(1), ones[:, 0].sum(1)], 1)
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    far = torch.stack([sizes[:, 1], sizes[:, 0]] * 2, 1)[:, None].float()
    return torch.cat([centres - halves, centres + halves], 2) * far


class QueryChoice(TorchFunctionMode):
    """Watches the first ``topk`` of scores [B, cells] inside a ``with`` block, and can dictate it.

    Rounding can tip that choice, and every result depends on it. So the network shows it, and the
    source is run again with the converted model's choice: see ``Proposals`` and
    ``DetectorTrace.replay`` in ``graphport_vision``.

    Args:
        dictated: The cells to choose, [B, queries]. By default they are the best ones.
    """

    def __init__(self, dictated: NDArray[Any] | None = None) -> None:
        super().__init__()
        self._dictated = None if dictated is None else torch.tensor(dictated)
        #: The cells' scores and the chosen ones, once a choice was made.
        self.seen: tuple[Tensor, ...] = ()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or self.seen or args[0].ndim != 2:
            return result
        chosen = result[1] if self._dictated is None else self._dictated
        self.seen = (args[0], chosen.int())
        return result[0], self.seen[1].long()  # so that it stays in the finished graph

    def within(self, step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function inside the block.

        Args:
            step: The part of the network that chooses.
            *arguments: For that function.
            **keywords: For that function.
        """
        with self:
            return step(*arguments, **keywords)
