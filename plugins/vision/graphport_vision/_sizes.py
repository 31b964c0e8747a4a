"""From ``--size`` and ``--batch`` to the axes of a plan, and the sizes to verify at."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.plugin import Axis, Extent, RequestError
from graphport_vision._image_model import SizeRule
from graphport_vision._options import Size

# The upper end of a range is tried up to here, which keeps verification within a laptop's memory.
_LARGEST_TRIED = 2048


def batch_axis(batch: Extent) -> Axis:
    traced = batch.clamp(2)  # exporters take a length of 1 for a constant
    other = batch.clamp(traced + 1)
    return Axis(extent=batch, traced=traced, others=(other if other != traced else batch.low,))


def check_size(size: Size, own: tuple[int, int], rule: SizeRule) -> None:
    if rule.fixed:
        if size != Size.parse(own):
            raise RequestError(
                f"This model takes {Size.parse(own)} and no other size.", "Leave --size out."
            )
        return
    if rule.height and size.height != Extent(rule.height, rule.height):
        raise RequestError(
            f"This model takes a height of {rule.height} and no other.",
            f"Give a size such as {Size.parse(own)}, or {rule.height}x32..{rule.height}x1024.",
        )
    if rule.one_size and not size.fixed:
        raise RequestError(
            "This model takes one size for each graph, since its code branches on the size.",
            f"Give a single size, such as --size {Size.parse(own)}.",
        )
    for extent in (size.height, size.width):
        for side in () if extent.high is None else (extent.low, extent.high):
            nearest = max(rule.smallest, round(side / rule.multiple) * rule.multiple)
            if side != nearest:
                steps = f", in multiples of {rule.multiple}" if rule.multiple > 1 else ""
                raise RequestError(
                    f"This model takes sides from {rule.smallest} up{steps}, and not {side}.",
                    f"The nearest that works is {nearest}.",
                )


@dataclass(frozen=True)
class Side:
    """The height or the width of an input."""

    extent: Extent
    own: int
    rule: SizeRule

    def takes(self, length: int) -> bool:
        allowed = length >= self.rule.smallest and length % self.rule.multiple == 0
        return allowed and length == self.extent.clamp(length)

    @property
    def usual(self) -> int:
        return self.extent.clamp(self.own)

    @property
    def ends(self) -> tuple[int, int]:
        """A short and a long length: the ends of a range, or well apart from the usual one."""
        if self.extent.high is None:
            return self._near(self.usual * 0.55), self._near(self.usual * 1.15)
        longest = max(self.usual, self._near(_LARGEST_TRIED))
        return self.extent.low, min(self.extent.high, longest)

    @property
    def between(self) -> int:
        return self._near(0.6 * self.ends[0] + 0.4 * self.ends[1])

    @property
    def axis(self) -> Axis:
        others = tuple(end for end in dict.fromkeys(self.ends) if end != self.usual)
        return Axis(
            extent=self.extent,
            traced=self.usual,
            others=others or (self.usual + self.rule.multiple,),
        )

    def _near(self, length: float) -> int:
        """An odd multiple, since a graph that is wrong off the stride is right at round sizes."""
        odd = (int(length / self.rule.multiple) | 1) * self.rule.multiple
        return self.extent.clamp(max(odd, self.rule.smallest))


def other_sizes(height: Side, width: Side) -> list[tuple[int, int]]:
    """The sizes to verify at, beside the usual one."""
    sizes = [(height.ends[0], width.ends[1]), (height.ends[1], width.ends[0])]
    if height.extent.high is not None:
        sizes.append((height.between, width.between))
    return [size for size in dict.fromkeys(sizes) if size != (height.usual, width.usual)]
