"""A segmenter as a module from images to logits, in each of mmseg's two modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor, nn

from graphport_openmmlab._parts import defined_in

# Their ``predict`` resizes the (first) output of ``forward``, and does nothing else.
_PLAIN_HEADS = ("BaseDecodeHead", "BaseCascadeDecodeHead", "DAHead", "EncHead")


class WholeImage(nn.Module):
    """Gives the head's small logits where it is known that mmseg would only resize them.

    Any other model is traced through its own prediction, up to logits at the input's size.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        heads = model.decode_head
        self.heads = list(heads) if isinstance(heads, nn.ModuleList) else [heads]
        decoder = defined_in(type(model), "encode_decode")
        steps = [defined_in(type(self.heads[-1]), name) for name in ("predict", "predict_by_feat")]
        stock = all(cls and cls.__module__.startswith("mmseg.") for cls in (decoder, *steps))
        self.plain = stock and all(cls and cls.__name__ in _PLAIN_HEADS for cls in steps)

    def forward(self, images: Tensor) -> Tensor:
        if not self.plain:
            return _scores(self.model, images)
        features = self.model.extract_feat(images)
        logits = self.heads[0](features)
        for head in self.heads[1:]:
            logits = head(features, logits)
        first: Tensor = logits[0] if isinstance(logits, tuple) else logits
        return first


class Refining(nn.Module):
    """PointRend's logits, and then what verification must know of its choices."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with recorded_choices(self.model) as inner:
            return _scores(self.model, images), *inner


@contextmanager
def recorded_choices(model: Any) -> Iterator[list[Tensor]]:
    """Gathers a ``Segmenter``'s inner outputs while the model's PointHead predicts."""
    head = model.decode_head[-1]
    inner: list[Tensor] = []
    choose = head.get_points_test

    def recording(logits: Tensor, doubt_of: Callable[[Tensor], Tensor], cfg: Any) -> Any:
        doubts = doubt_of(logits)
        cells, places = choose(logits, lambda _: doubts, cfg)
        if not inner:
            inner.append(logits.clone())  # the head goes on to write into it
        inner.extend((doubts, cells))
        return cells, places

    head.get_points_test = recording
    try:
        yield inner
    finally:
        del head.get_points_test


class SlidingWindows(nn.Module):
    """The mean of overlapping windows' logits, for any input that holds a window.

    In a trace the windows are one batch, so their number is dynamic. The task makes a loop of it.
    """

    def __init__(self, model: Any, crop: tuple[int, int], stride: tuple[int, int]) -> None:
        super().__init__()
        self.model, self.crop, self.stride = model, crop, stride
        self.channels = model.out_channels

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = map(_Windows, images.shape[2:], self.crop, self.stride)
        traced = cast(Any, torch.jit).is_tracing()
        if not (traced or torch.onnx.is_in_onnx_export()):
            return self._in_turn(images, rows, columns)
        # A sheet has the windows side by side, as [B, C, rows * height, columns * width].
        sheet = columns.spread(rows.spread(images, 2), 3)
        colours = int(images.shape[1])
        tiles = sheet.reshape(-1, colours, rows.count, rows.crop, columns.count, columns.crop)
        tiles = tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, colours, *self.crop)
        if traced:
            few = _Mark.apply(tiles, (2, colours))
            scores = _Mark.apply(_scores(self.model, few), (len(tiles), 1))
        else:
            scores = _scores(self.model, tiles)
        channels = scores.shape[1]
        tiles = scores.reshape(-1, rows.count, columns.count, channels, *self.crop)
        # Channels last: OpenVINO 2026 gathers wrongly along the last axis of so large a tensor.
        sheet = tiles.permute(0, 1, 4, 2, 5, 3).reshape(
            -1, rows.count * rows.crop, columns.count * columns.crop, channels
        )
        return columns.merge(rows.merge(sheet, 1), 2).permute(0, 3, 1, 2)

    def _in_turn(self, images: Tensor, rows: _Windows, columns: _Windows) -> Tensor:
        sums = images.new_zeros(len(images), self.channels, *images.shape[2:])
        overlaps = images.new_zeros(images.shape[2:])
        for y, x in product(rows.starts.tolist(), columns.starts.tolist()):
            window = ..., slice(y, y + rows.crop), slice(x, x + columns.crop)
            sums[window] += _scores(self.model, images[window])
            overlaps[window] += 1
        return sums.div_(overlaps)


class _Mark(torch.autograd.Function):
    """Where the work on windows starts or ends: in the graph, a Compress that keeps every row.

    While it is traced it gives so many rows and channels as ``lengths`` says. So the network runs
    on few windows, and a single class is merged.
    """

    @staticmethod
    def forward(context: Any, batch: Tensor, lengths: tuple[int, int]) -> Tensor:
        return batch[:1, : lengths[1]].expand(*lengths, -1, -1)

    @staticmethod
    def symbolic(graph: Any, batch: Any, lengths: tuple[int, int]) -> Any:
        first = graph.op("Constant", value_t=torch.tensor([0]))
        rows = graph.op("Gather", graph.op("Shape", batch), first)
        every = graph.op("ConstantOfShape", rows, value_t=torch.tensor([True]))
        return graph.op("Compress", batch, every, axis_i=0)


class _Windows:
    """Along one axis. The last window is moved back to end with the image."""

    def __init__(self, length: int, crop: int, stride: int) -> None:
        self.length, self.crop = length, crop
        self.count = (length - crop + stride - 1) // stride + 1
        self.most_overlapping = math.ceil(crop / stride) + 1
        starts = torch.arange(self.count) * stride
        self.starts = starts - (starts + crop - length) * (starts + crop > length)

    def spread(self, x: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, (self.starts[:, None] + torch.arange(self.crop)).flatten())

    def merge(self, sheet: Tensor, axis: int) -> Tensor:
        pixels = torch.arange(self.length)
        within = pixels[:, None] - self.starts
        first = (within >= self.crop).long().sum(1)
        covering = (within >= 0).long().sum(1) - first
        terms = []
        for step in range(self.most_overlapping):
            present = (covering > step).long()
            window = first + step * present
            values = sheet.index_select(axis, window * self.crop + pixels - self.starts[window])
            share = present.float() / covering.float()
            terms.append(values * (share[:, None, None] if axis == 1 else share[:, None]))
        return sum(terms[1:], terms[0])


def _scores(model: Any, images: Tensor) -> Tensor:
    size = images.shape[2:]
    scores: Tensor = model.encode_decode(images, [{"img_shape": size, "ori_shape": size}])
    return scores
