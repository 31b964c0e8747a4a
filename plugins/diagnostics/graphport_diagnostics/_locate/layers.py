"""The first layer of the source whose output the graph does not have.

Exporters rename and fuse, so tensors are found by their values and not by their names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from graphport.plugin import Layer
from graphport_diagnostics._locate.runs import Run, describe_gap, gap, threshold_for

_GLANCE = 4096


def final_gap(layers: Sequence[Layer], run: Run) -> float:
    outputs = (run.tensors[value.name] for value in run.graph.graph.output)
    return max(map(gap, layers[-1].outputs, outputs))


def parting_layer(layers: Sequence[Layer], run: Run, limit: float) -> str | None:
    if (at_the_end := final_gap(layers, run)) <= limit:
        return None
    threshold = threshold_for(at_the_end, limit)
    by_size = defaultdict(list)
    for array in run.tensors.values():
        by_size[array.size, array.dtype].append(array.ravel())

    def distance(arrays: Sequence[Any]) -> float:
        """Of the array that is farthest from all of the graph's."""
        worst = 0.0
        for values in (each.ravel() for each in arrays if each.dtype.kind == "f"):
            step = values.size // _GLANCE + 1
            rivals = by_size[values.size, values.dtype]
            ranked = sorted(rivals, key=lambda rival: gap(values[::step], rival[::step]))
            worst = max(worst, min((gap(values, r) for r in ranked[:3]), default=float("inf")))
        return worst

    def own_gap(layer: Layer) -> float:
        """A layer that passes its input on is found by name, as its values are there anyway."""
        if len(layer.inputs) != 1 or not layer.outputs or gap(layer.inputs[0], layer.outputs[0]):
            return distance(layer.outputs)
        scope = _scope(layer.name)
        nodes = [node for node in run.graph.graph.node if layer.name and scope.search(node.name)]
        last = run.tensors.get(nodes[-1].output[0]) if nodes else None
        return distance(layer.outputs) if last is None else gap(layer.outputs[0], last)

    def least_gap(place: int) -> float:
        """Of the layer or those after it: a convolution may have been fused with its norm."""
        least = own_gap(layers[place])
        for earlier, later in pairwise(layers[place:]):
            if least <= threshold or not _feeds(earlier, later):
                break
            least = min(least, own_gap(later))
        return least

    gaps = ((layer, least_gap(place)) for place, layer in enumerate(layers))
    layer, found = next((layer, each) for layer, each in gaps if each > threshold)
    what = f"layer {layer.name!r} ({layer.kind})" if layer.name else "the network's own code"
    if layer.name and distance(layer.inputs) > threshold:
        return f"the code that makes the input of {what}"
    return f"{what}, {describe_gap(found)}"


def _scope(name: str) -> re.Pattern[str]:
    """The nodes of the layer "a.0.b" are called "/a/a.0/b/Conv", or "/a.0/b/Conv"."""
    parts = re.split(r"\.(?!\d)", name)
    return re.compile("/" + "/(?:[^/]+/)?".join(map(re.escape, parts)) + "/")


def _feeds(first: Layer, second: Layer) -> bool:
    """The second takes the first's output, or is a container that ends with it."""
    taken = (*second.inputs, *second.outputs)
    return any(gap(output, each) == 0 for output in first.outputs for each in taken)
