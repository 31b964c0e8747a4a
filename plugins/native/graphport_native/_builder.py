"""Making layers, and fusing steps into them.

A tensor is a list of channels, each of which some layer makes. So Concat, Slice and a shuffle of
channels cost nothing: a convolution reads the pieces where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport_native._table import Activation, Kind, Layer, View, Window

#: A channel's number is its layer's place times this, plus its place in the layer.
_STRIDE = 1 << 20
#: Of two weights whose products x86 adds in 16 bits.
_LARGEST_PAIR = 128
#: What a layer does after its kernel, in order. It can take on only steps that come later.
_AFFINE, _EARLY_RESIDUAL, _ACTIVATION, _LATE_RESIDUAL, _CLOSED = range(5)


@dataclass(frozen=True)
class Tensor:
    #: The numbers of its channels. Negative ones, from -_STRIDE up, are the network's input.
    channels: NDArray[Any]
    #: For each channel. No layer has applied these yet.
    scale: Any = 1.0
    offset: Any = 0.0
    #: Nothing else reads its layers, so they may be changed.
    owned: bool = False
    #: Set if it is quantized.
    zeros: NDArray[Any] | None = None

    def times(self, scale: Any, offset: Any = 0.0) -> Tensor:
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)

    def each(self, values: Any) -> NDArray[Any]:
        """One of ``values`` for each channel, flat."""
        return np.broadcast_to(values, self.channels.shape).ravel()

    def rearranged(self, arrange: Callable[[NDArray[Any]], NDArray[Any]]) -> Tensor:
        parts = (self.channels, self.scale, self.offset)
        channels, scale, offset = (arrange(np.broadcast_to(p, self.channels.shape)) for p in parts)
        return Tensor(channels, scale, offset)


class Builder:
    def __init__(self, input_channels: int) -> None:
        self.input = Tensor(np.arange(input_channels) - _STRIDE)
        self.layers: list[Layer] = []
        self._next_step: dict[Layer, int] = {}

    def add(self, layer: Layer) -> Tensor:
        self.layers.append(layer)
        self._next_step[layer] = _CLOSED if layer.kind is Kind.INPUT else _AFFINE
        return Tensor((len(self.layers) - 1) * _STRIDE + np.arange(layer.channels), owned=True)

    def plain(self, x: Tensor) -> Tensor:
        """With its scale and offset applied by layers."""
        if (x.channels < 0).any():
            x = self._from_input(x)
        if np.all(x.scale == 1) and np.all(x.offset == 0):
            return Tensor(x.channels, owned=x.owned)
        scale, offset = x.each(x.scale), x.each(x.offset)

        def apply(layer: Layer, places: NDArray[Any]) -> None:
            layer.scale = layer.scale * scale[places]
            layer.bias = layer.bias * scale[places] + offset[places]

        return self._extended(Tensor(x.channels, owned=x.owned), _AFFINE, apply)

    def activate(
        self, x: Tensor, kind: Activation, low: float = -math.inf, high: float = math.inf
    ) -> Tensor:
        def apply(layer: Layer, _: object) -> None:
            layer.activation, layer.low, layer.high = kind, low, high
            self._next_step[layer] = _LATE_RESIDUAL

        return self._extended(self.plain(x), _ACTIVATION, apply)

    def sum(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.plain(a), self.plain(b)
        result = np.empty(a.channels.size, np.int64)
        for places, *views in list(self._pieces(a, b)):
            (host, tensor), (other, _) = sorted(
                zip(views, (a, b), strict=True), key=lambda each: -self.layers.index(each[0].layer)
            )
            free = host.layer is not other.layer and not host.layer.residual
            layer, result[places] = self._host(host, tensor.owned and free, _LATE_RESIDUAL)
            layer.residual, layer.residual_is_last = other, self._next_step[layer] > _EARLY_RESIDUAL
            self._next_step[layer] = _CLOSED if layer.residual_is_last else _ACTIVATION
        return Tensor(result.reshape(a.channels.shape), owned=True)

    def by_channel(
        self, make: Callable[[list[View], NDArray[Any]], Layer], *inputs: Tensor
    ) -> Tensor:
        """For a step on each channel alone. ``make`` gets a piece of each input, and its places."""
        result = np.empty(inputs[0].channels.size, np.int64)
        for places, *views in list(self._pieces(*map(self.plain, inputs))):
            result[places] = self.add(make(views, places)).channels
        return Tensor(result.reshape(inputs[0].channels.shape), owned=True)

    def quantize(self, x: Tensor, zeros: NDArray[Any]) -> Tensor:
        """To whole numbers, plus the zero points. The layers that make it write those bytes too."""
        if (x.channels < 0).any() or np.any(x.offset != 0):
            x = self.plain(x)
        factors, zeros, result = x.each(x.scale), x.each(zeros), x.channels.ravel().copy()
        for places, view in list(self._pieces(x)):
            layer, part = view.layer, slice(view.first, view.first + view.channels)
            same = (layer.factor[part] == factors[places]) & (layer.zero[part] == zeros[places])
            if not np.all(same | (layer.factor[part] == 0)):  # another reader has another grid
                layer, result[places] = self._host(view, False, _AFFINE)
                part = slice(None)
            layer.factor[part], layer.zero[part] = factors[places], zeros[places]
        return Tensor(result, zeros=zeros)

    def convolve(self, x: Tensor, weights: NDArray[Any], rows: Window, columns: Window) -> Tensor:
        """``weights`` are [outputs, inputs, rows, columns], and int8 for a quantized input."""
        is_int8 = x.zeros is not None
        sources, parts = [], []
        for places, view in self._pieces(x if is_int8 else self.plain(x)):
            part = weights[:, places].transpose(0, 2, 3, 1)
            halves = [part // 2, part - part // 2] if is_int8 and _saturates(part) else [part]
            sources += [view._replace(is_bytes=is_int8)] * len(halves)
            parts += [half.reshape(*part.shape[:2], -1) for half in halves]
        stored = np.concatenate(parts, 2).astype(np.int8 if is_int8 else "<f4")
        return self.add(
            Layer(Kind.CONVOLUTION, len(weights), sources, rows, columns, weights=stored)
        )

    def view(self, x: Tensor) -> View:
        """All of its channels, in one piece."""
        x = self.plain(x)
        if np.any(np.diff(x.channels.ravel()) != 1):
            count = x.channels.size
            x = self.convolve(x, np.eye(count).reshape(count, count, 1, 1), Window(), Window())
        ((_, view),) = self._pieces(x)
        return view  # type: ignore[no-any-return]

    def _from_input(self, x: Tensor) -> Tensor:
        """A layer that takes the input in. It applies the scales too, if each channel has one."""
        count, is_input = self.input.channels.size, x.channels < 0
        layer, own = Layer(Kind.INPUT, count), x.channels[is_input] + _STRIDE
        channels = x.channels.copy()
        channels[is_input] = self.add(layer).channels[own]
        if not is_input.all() or len(set(own.tolist())) < own.size:
            return Tensor(channels, x.scale, x.offset)
        layer.scale[own], layer.bias[own] = x.each(x.scale), x.each(x.offset)
        return Tensor(channels)

    def _pieces(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Runs of channels that are neighbours in each tensor: their places, and their views."""
        flat = np.stack([each.channels.ravel() for each in tensors])
        order = np.arange(flat.shape[1])
        if len(set(flat[0].tolist())) == len(order):
            order = flat[0].argsort()
        breaks = np.flatnonzero((np.diff(flat[:, order]) != 1).any(0)) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(order)]):
            firsts = (divmod(each, _STRIDE) for each in flat[:, order[start]].tolist())
            yield (
                order[start:end],
                *(View(self.layers[n], first, end - start) for n, first in firsts),
            )

    def _extended(
        self, x: Tensor, step: int, apply: Callable[[Layer, NDArray[Any]], None]
    ) -> Tensor:
        result = np.empty(x.channels.size, np.int64)
        for places, view in list(self._pieces(x)):
            layer, result[places] = self._host(view, x.owned, step)
            apply(layer, places)
        return Tensor(result.reshape(x.channels.shape), owned=True)

    def _host(self, view: View, owned: bool, step: int) -> tuple[Layer, NDArray[Any]]:
        """A layer that can take on that step, and its channels: the view's own, or else a copy."""
        layer = view.layer
        if owned and view.channels == layer.channels and self._next_step[layer] <= step:
            return layer, self.layers.index(layer) * _STRIDE + np.arange(layer.channels)
        layer = Layer(Kind.COPY, view.channels, [view])
        return layer, self.add(layer).channels


def _saturates(weights: NDArray[Any]) -> bool:
    """For [..., channels]. With an odd number of them, any two can be a pair."""
    wide = weights.astype(np.int32)
    pairs = 2 * wide if wide.shape[-1] % 2 else wide[..., ::2] + wide[..., 1::2]
    return bool(np.abs(pairs).max() > _LARGEST_PAIR)
