"""A layer in a form that both exporters can write."""

import torch
from torch import Tensor, nn

__all__ = ["AdaptiveMaxPool"]


class AdaptiveMaxPool(nn.Module):
    """Adaptive max pooling as slices, whose ends the graph computes from any size.

    Args:
        cells: The height and width of the result.
    """

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, x: Tensor) -> Tensor:
        return self._rows(self._rows(x).transpose(2, 3)).transpose(2, 3).contiguous()

    def _rows(self, x: Tensor) -> Tensor:
        cells, length = self.cells, x.shape[2]
        windows = [
            x[:, :, cell * length // cells : ((cell + 1) * length + cells - 1) // cells]
            for cell in range(cells)
        ]
        return torch.cat([window.amax(2, keepdim=True) for window in windows], 2)
