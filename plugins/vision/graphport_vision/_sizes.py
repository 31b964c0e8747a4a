"""From ``--size`` and ``--batch`` to the axes of a plan, and the sizes to verify at."""

from __future__ import annotations

from graphport.plugin import Extent, RequestError
from graphport_onnx.inputs import Side, Size
from graphport_vision._image_model import SizeRule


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


def other_sizes(height: Side, width: Side) -> list[tuple[int, int]]:
    """The sizes to verify at, beside the usual one."""
    sizes = [(height.ends[0], width.ends[1]), (height.ends[1], width.ends[0])]
    if height.extent.high is not None:
        sizes.append((height.between, width.between))
    return [size for size in dict.fromkeys(sizes) if size != (height.usual, width.usual)]
