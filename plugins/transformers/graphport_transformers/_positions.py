"""Position embeddings as constants, for a graph of one size.

They depend on the size alone, and some are made with operators that an exporter lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def compute_once(network: Any) -> None:
    """The network runs at each size before it is traced, so the exporter sees only the results."""
    for module in network.modules():
        if hasattr(module, "interpolate_pos_encoding") and hasattr(module, "position_embeddings"):
            module.interpolate_pos_encoding = _remembering(module.interpolate_pos_encoding)
        elif type(module).__name__ == "DINOv3ViTRopePositionEmbedding":
            module.forward = _remembering(module.forward)


def _remembering(compute: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[tuple[int, ...], Any] = {}

    def remembered(batch: Any, *sides: Any) -> Any:
        key = tuple(map(int, (*batch.shape[1:], *sides)))
        if key not in results:
            results[key] = compute(batch, *sides)
        return results[key]

    return remembered
