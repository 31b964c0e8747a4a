"""Which layers are run, in which order, and at which cells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from graphport_native._table import Kind, Layer, Level, View

#: Farther from the candidates, most cells would be needed anyway.
_WIDEST_RADIUS = 4
_EVERYWHERE = (-1, 0)


def schedule(
    layers: Sequence[Layer], whole: Iterable[View], levels: Sequence[Level]
) -> list[Layer]:
    """The layers that make the ``whole`` maps, and then those that only candidates need.

    A detector's boxes matter only at the few cells whose scores can pass the threshold.
    """
    #: For each layer: the levels that need it, each with how far around their candidates.
    needs: dict[Layer, list[tuple[int, int]]] = defaultdict(list)

    def need(view: View, level: int, radius: int) -> None:
        needs[view.layer].append((level, radius))
        view.layer.has_bytes |= view.is_bytes
        view.layer.has_floats |= not view.is_bytes

    for view in (*whole, *(level.gate for level in levels)):
        need(view, *_EVERYWHERE)
    for number, level in enumerate(levels):
        for view in filter(None, level.maps):
            need(view, number, 0)
    for layer in (layer for layer in reversed(layers) if layer in needs):
        (level_number, *others), radius = (
            {n for n, _ in needs[layer]},
            max(r for _, r in needs[layer]),
        )
        sparse = (
            level_number >= 0 and not others and radius <= _WIDEST_RADIUS and _keeps_cells(layer)
        )
        layer.level, layer.radius = (level_number, radius) if sparse else _EVERYWHERE
        reach = max(max(each.before, each.after) for each in (layer.rows, layer.columns))
        for view in layer.reads:
            need(view, layer.level, layer.radius + reach)
    return sorted((layer for layer in layers if layer in needs), key=lambda layer: layer.level >= 0)


def _keeps_cells(layer: Layer) -> bool:
    """Whether each cell of its output comes from those around the same cell of its inputs."""
    if layer.kind is Kind.COPY:
        return len(layer.sources) == 1
    return layer.kind in (Kind.CONVOLUTION, Kind.DEPTHWISE) and all(
        each.stride == 1 and each.before + each.after == (each.size - 1) * each.dilation
        for each in (layer.rows, layer.columns)
    )
