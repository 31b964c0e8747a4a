"""Choosing the candidates that reach NMS, on the host or in a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphport_onnx import Admission
from graphport_vision._array_ops import ArrayOps
from graphport_vision._detection.description import Decoding

#: The score of what is not admitted, and a value between that and any threshold.
DROPPED, NOT_DROPPED = -2.0, -1.5
_SMALLEST_FACTOR = 1e-30
_END = 2**31 - 1


def admit(
    ops: ArrayOps,
    decoded: Mapping[str, Any],
    decoding: Decoding,
    grids: Sequence[Any],
    rules: Admission,
    threshold: Any,
    slack: float = 0,
) -> Any:
    """The scores [B, N, C], with ``DROPPED`` for what the rules or the threshold leave out.

    ``slack`` moves every limit down by that much, which shows what only just passes or fails.
    """
    scores = ranks = decoded["scores"]
    priors = [len(level.priors) for level in decoding.levels]

    def eased(limit: Any) -> Any:
        return limit - slack if slack else limit

    def without(values: Any, measure: Any, limit: Any) -> Any:
        return ops.where(measure < eased(limit), DROPPED, values)

    def best_of(values: Any, limit: int) -> Any:
        ranked = ops.largest(values) if rules.limit_boxes else values
        return without(values, ranked, ops.kth_largest(ranked, limit, DROPPED))

    if rules.drop_last_class:
        last = ops.part(scores, -1, _END) * 0 + DROPPED
        scores = ranks = ops.join([ops.part(scores, 0, -1), last])
    if rules.before_factor and "factors" in decoded:
        ranks = scores / ops.clip(decoded["factors"], _SMALLEST_FACTOR, 1)
    if rules.factor_threshold is not None:
        ranks = without(ranks, decoded["factors"], rules.factor_threshold)
    if rules.best_class_only:
        ranks = without(ranks, scores, ops.largest(scores))
    if rules.peak_window > 1:
        levels = zip(ops.split_levels(scores, grids, priors), grids, strict=True)
        peaks = [ops.neighbourhood_max(rows, grid, rules.peak_window) for rows, grid in levels]
        ranks = without(ranks, scores, ops.join(peaks, axis=1))
    ranks = ops.where(eased(threshold) < ranks, ranks, DROPPED)
    if rules.limit and rules.limit_per_level:
        ranks = ops.join(
            [best_of(rows, rules.limit) for rows in ops.split_levels(ranks, grids, priors)], axis=1
        )
    elif rules.limit:
        ranks = best_of(ranks, rules.limit)
    if rules.drop_empty_boxes:
        far = ops.part(decoded["boxes"], 2, 4)
        crossing = far * -1 if decoding.rotation else ops.part(decoded["boxes"], 0, 2) - far
        ranks = ops.where(ops.largest(crossing) < slack, ranks, DROPPED)
    return ops.where(ranks < NOT_DROPPED, DROPPED, scores)
