"""INT8 with a scale and a zero point for each channel of a convolution's input.

The scales are folded into the weights, so the sums need no more work. Only dense convolutions are
quantized, and they give floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from graphport.plugin import Conversion, RequestError, Tensors
from graphport_onnx._precision.int8 import Int8
from graphport_onnx._precision.network import attribute
from graphport_onnx._precision.qdq import Grid, Piece
from graphport_onnx._precision.weights import is_depthwise, per_channel

#: A channel's span is the widest one's, times their ratio to this power. A lower power moves the
#: rounding errors from the weights to the inputs, and leaves room for what calibration missed.
_POWERS = {"equalized": 0.45, "minmax": 0.85}
_QUIETEST = 1e-3
#: The kernels' sums have 32 bits.
_MOST_PRODUCTS = 15000


def calibrate(graph: onnx.ModelProto, conversion: Conversion, batches: Sequence[Tensors]) -> Int8:
    kind = ChannelInt8 if conversion.capabilities.int8_per_channel else Int8
    return kind(graph, conversion, batches)


class ChannelInt8(Int8):
    def __init__(
        self, graph: onnx.ModelProto, conversion: Conversion, batches: Sequence[Tensors]
    ) -> None:
        super().__init__(graph, conversion, batches)
        self._image = conversion.plan.inputs[0].name, conversion.plan.description.get("preprocess")
        self._grids = {method: self._choose_grids(_POWERS[method]) for method in self.methods}

    def _methods(self, asked: str | None) -> Sequence[str]:
        if asked and asked not in _POWERS:
            raise RequestError(
                f"This backend has a range for each channel, which {asked} does not give.",
                f"Use --calibration-method {' or '.join(_POWERS)}, or leave it out.",
            )
        return [asked or "equalized"]  # minmax looks better only on the calibration's own images

    def _obstacle(self, layer: onnx.NodeProto) -> str | None:
        if obstacle := super()._obstacle(layer):
            return obstacle
        if is_depthwise(self._network, layer):
            return "is depthwise"
        weights = self._network.constants.get(layer.input[1])
        return (
            "has too many inputs"
            if weights and np.prod(weights.dims[1:]) > _MOST_PRODUCTS
            else None
        )

    def _choose_grids(self, power: float) -> dict[str, NDArray[Any]]:
        """For each tensor, its channels' scales and zero points.

        A channel that is seen again, in a Concat or a Slice, has the same ends. It keeps its grid,
        so that it is quantized only once.
        """
        known: dict[tuple[float, float], tuple[float, float]] = {}
        grids = {}
        for name, statistics in self._statistics.items():
            lows, highs = np.nan_to_num(statistics.channel_ends, posinf=0, neginf=0)
            widest = (highs - lows).max() or 1
            spans = widest * np.maximum((highs - lows) / widest, _QUIETEST) ** power
            zeros = np.ceil(-lows / spans * 255).clip(0, 255)
            ends = zip(lows.tolist(), highs.tolist(), strict=True)
            own = zip(spans / 255, zeros, strict=True)
            grids[name] = np.array(list(map(known.setdefault, ends, own)), np.float32).T
        return grids

    def _piece(self, original: onnx.NodeProto, method: str) -> Piece:
        piece, layer, source = Piece(), deepcopy(original), original.input[0]
        weights, *bias = (
            numpy_helper.to_array(self._network.constants[n]) for n in layer.input[1:] if n
        )
        scales, zeros = self._grids[method][source]
        shifts, (image, rule) = np.zeros_like(scales), self._image
        if source == image and rule:  # pixels are on a grid already
            mean, std = (np.array(rule[key][: len(scales)], np.float32) for key in ("mean", "std"))
            scales, zeros = 1 / std, np.rint(mean).clip(0, 255)
            shifts = mean - zeros
        steps = f"{layer.name}/steps"
        piece.multiply(source, per_channel(1 / scales, weights.ndim - 1), steps)
        if shifts.any():
            inputs = [
                steps,
                piece.constant(per_channel(shifts, weights.ndim - 1), f"{steps}/shifts"),
            ]
            piece.nodes.append(
                helper.make_node("Add", inputs, [steps := f"{steps}/shifted"], steps)
            )
        whole = Grid(np.ones_like(scales), zeros.astype(np.uint8), 1)

        def by_input(values: NDArray[Any]) -> NDArray[Any]:
            """Laid out to multiply the weights."""
            rows = values.reshape(attribute(layer, "group", 1), -1)
            return rows.repeat(len(weights) // len(rows), 0).reshape(
                *weights.shape[:2], *[1] * (weights.ndim - 2)
            )

        def summed(products: NDArray[Any]) -> Any:
            return products.reshape(len(weights), -1).sum(1, np.float64)

        folded = weights * by_input(scales)
        grid = _grid_without_saturation(folded)
        rounded = grid.integers(folded) * per_channel(grid.scale, weights.ndim)
        # The bias makes up for what the shifts and the rounding add on average.
        means = self._statistics[source].means / scales
        error = summed((rounded - folded) * by_input(means)) + summed(rounded * by_input(shifts))
        layer.input[:] = [
            piece.round(steps, f"{layer.name}/input", whole),
            piece.stored(folded, f"{layer.name}/constant_1", grid, False),
            piece.constant((sum(bias) - error).astype(np.float32), f"{layer.name}/constant_2"),
        ]
        piece.nodes.append(layer)
        return piece


def _grid_without_saturation(weights: NDArray[Any]) -> Grid:
    """x86 without VNNI adds the products of two neighbouring channels in 16 bits.

    Those hold if the two weights add up to 128 at most. That costs less than a bit.
    """
    peaks = np.abs(weights).reshape(len(weights), -1).max(1)
    pairs = 2 * peaks  # an odd number of channels pairs the last with another pixel's
    if weights.shape[1] % 2 == 0:
        pairs = np.abs(weights[:, ::2] + weights[:, 1::2]).reshape(len(weights), -1).max(1)
    return Grid.of_weights(np.maximum(peaks, pairs)[:, None], 0, 127)
