"""Group norm for maps at a quarter of the input's size.

ONNX Runtime adds a group's values one after another in float32. At 800x1088 that is off by 2e-4.
A mean of the rows' means keeps each sum short. It is slower, so smaller maps keep the operator.
"""

from __future__ import annotations

from torch import Tensor, nn


class RowwiseGroupNorm(nn.Module):
    def __init__(self, source: nn.GroupNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = source.weight, source.bias, source.eps
        self.groups, self.members = source.num_groups, source.num_channels // source.num_groups

    def forward(self, x: Tensor) -> Tensor:
        centred = x - self._group_means(x)
        scale = (self._group_means(centred * centred) + self.eps).rsqrt()
        if self.weight is None:
            return centred * scale
        return centred * (scale * self.weight[:, None, None]) + self.bias[:, None, None]

    def _group_means(self, x: Tensor) -> Tensor:
        """[B, C, 1, 1]."""
        means = x.mean(3).mean(2).reshape(-1, self.groups, self.members).mean(2, keepdim=True)
        return means.repeat(1, 1, self.members).reshape(-1, self.groups * self.members, 1, 1)


FOR_LARGE_MAPS = {"torch.nn.modules.normalization.GroupNorm": RowwiseGroupNorm}
