"""PyTorch fallbacks for the compiled operators that mmcv-lite lacks.

They serve the source model's own predictions. Their signatures are those that mmcv calls, and
those that take an ``output`` write into it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision import ops

from graphport.plugin import UnavailableError

_AVERAGE = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    kept: Tensor = ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)
    return kept


def softnms(boxes: Tensor, scores: Tensor, dets: Tensor, **given: float) -> Tensor:
    grown = boxes + boxes.new_tensor([0, 0, given["offset"], given["offset"]])
    waiting, scores, taken = torch.arange(len(boxes)), scores.clone(), []
    while len(waiting):
        taken.append(best := waiting[scores[waiting].argmax()])
        waiting = waiting[waiting != best]
        iou = ops.box_iou(grown[best, None], grown[waiting])[0].nan_to_num()
        beyond = iou >= given["iou_threshold"]
        factors = (~beyond, 1 - iou * beyond, (-iou * iou / given["sigma"]).exp())
        scores[waiting] *= factors[int(given["method"])]
        waiting = waiting[scores[waiting] >= given["min_score"]]
    order = torch.tensor(taken, dtype=torch.int64)
    dets[: len(order)] = torch.cat([boxes[order], scores[order, None]], 1)
    return order


def contour_expand(kernels: Tensor, labels: Tensor, least_area: int, _count: int) -> list[Any]:
    """mmcv means to grow through each kernel in turn, and in fact reads only the largest."""
    seeds, inside = labels.numpy(), kernels[0].numpy()
    seeds = seeds * (np.bincount(seeds.ravel())[seeds] >= least_area)
    grown: list[Any] = _flood(seeds, seeds > 0, lambda _, y, x: inside[y, x]).tolist()
    return grown


def pixel_group(*arguments: Any) -> list[list[float]]:
    """For each label: its mean score, its area, and the x and y of each of its pixels."""
    scores, inside, vectors, seeds, edges = (each.numpy() for each in arguments[:5])
    count, reach = arguments[5:]
    means = {label: vectors[seeds == label].mean(0) for label in range(1, count)}

    def joins(label: int, y: int, x: int) -> Any:
        return inside[y, x] and ((vectors[y, x] - means[label]) ** 2).sum() < reach**2

    grown = _flood(seeds, (seeds > 0) & (edges > 0), joins)
    regions = [np.nonzero(grown == label) for label in means]
    rows = [[scores[y, x].mean(), len(x), *np.column_stack([x, y]).ravel()] for y, x in regions]
    return [[0, 0], *rows]


def _flood(seeds: Any, starts: Any, joins: Callable[[int, int, int], Any]) -> Any:
    labels, queue = seeds.copy(), deque(np.argwhere(starts).tolist())
    while queue:
        row, column = queue.popleft()
        for y, x in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            on_the_map = 0 <= y < labels.shape[0] and 0 <= x < labels.shape[1]
            if on_the_map and not labels[y, x] and joins(labels[row, column], y, x):
                labels[y, x] = labels[row, column]
                queue.append([y, x])
    return labels


def deform_conv_forward(
    features: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **given: int
) -> None:
    stride, padding, dilation = ((given[f"{k}H"], given[f"{k}W"]) for k in ("d", "pad", "dilation"))
    output.copy_(ops.deform_conv2d(features, offset, weight, None, stride, padding, dilation))


def modulated_deform_conv_forward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    _columns: Tensor,
    **given: int,
) -> None:
    geometry = ((given[f"{k}_h"], given[f"{k}_w"]) for k in ("stride", "pad", "dilation"))
    used_bias = bias if given["with_bias"] else None
    output.copy_(ops.deform_conv2d(features, offset, weight, used_bias, *geometry, mask=mask))


def psamask_forward(masks: Tensor, output: Tensor, psa_type: int, **given: int) -> None:
    """Lays the mask of each position over the feature map, centred on that position."""
    batch, _, height, width = masks.shape
    rows, columns = torch.arange(height), torch.arange(width)
    # By [covered row, covered column, row, column]: the place in the mask.
    y = rows.view(-1, 1, 1, 1) - rows.view(-1, 1) + given["half_h_mask"]
    x = columns.view(-1, 1, 1) - columns + given["half_w_mask"]
    inside = (y >= 0) & (y < given["h_mask"]) & (x >= 0) & (x < given["w_mask"])
    channel = ((y * given["w_mask"] + x) * inside).reshape(1, height * width, -1)
    laid = masks.flatten(2).gather(1, channel.expand(batch, -1, -1)) * inside.view_as(channel)
    distributes = psa_type == 1
    output.copy_((laid.transpose(1, 2) if distributes else laid).reshape_as(output))


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **given: Any
) -> None:
    if given["pool_mode"] != _AVERAGE:
        _absent("roi_align_forward, for max pooling")()
    size = (given["aligned_height"], given["aligned_width"])
    settings = (given["spatial_scale"], given["sampling_ratio"], given["aligned"])
    output.copy_(ops.roi_align(features, rois, size, *settings))


def roi_align_rotated_forward(features: Tensor, rois: Tensor, output: Tensor, **given: Any) -> None:
    count, sides = given["sampling_ratio"], torch.tensor(features.shape[:1:-1])
    if count <= 0 or not given["aligned"]:
        _absent("roi_align_rotated_forward, for these settings")()
    shape = [1, 1, given["pooled_height"] * count, given["pooled_width"] * count]
    for row, (image, x, y, width, height, angle) in enumerate(rois.tolist()):
        turn = np.exp(1j * angle * (1 if given["clockwise"] else -1))
        along, down, middle = turn * width / 2, 1j * turn * height / 2, x + 1j * y
        frame = torch.tensor([[each.real, each.imag] for each in (along, down, middle)]).T
        places = functional.affine_grid(frame[None] * given["spatial_scale"], shape, False)
        grid = (2 * places / sides - 1).to(features.dtype)
        taken = functional.grid_sample(
            features[int(image)][None], grid, "bilinear", "border", False
        )
        near = ((places >= -0.5) & (places <= sides + 0.5)).all(3)
        output[row] = functional.avg_pool2d(taken * near, count)[0]


def nms_rotated(
    boxes: Tensor,
    _scores: Tensor,
    order: Tensor,
    _sorted: Tensor,
    labels: Tensor,
    limit: float,
    *_: bool,
) -> Tensor:
    from shapely import Polygon, affinity, area, intersection

    def outline(x: float, y: float, width: float, height: float, angle: float) -> Polygon:
        upright = Polygon.from_bounds(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return affinity.rotate(upright, angle, origin=(x, y), use_radians=True)

    shapes = np.array([outline(*box[:5]) for box in boxes.tolist()])
    groups = labels.numpy() if len(labels) else np.zeros(len(boxes))
    kept, waiting = [], order.numpy()
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        shared = area(intersection(shapes[best], shapes[waiting]))
        apart = shared <= limit * (area(shapes[best]) + area(shapes[waiting]) - shared)
        waiting = waiting[apart | (groups[waiting] != groups[best])]
    return torch.tensor(kept)


_FALLBACKS = (
    nms,
    nms_rotated,
    softnms,
    contour_expand,
    pixel_group,
    deform_conv_forward,
    modulated_deform_conv_forward,
    psamask_forward,
    roi_align_forward,
    roi_align_rotated_forward,
)


def extension() -> ModuleType:
    """A module to serve as ``mmcv._ext``."""
    module = module_from_spec(ModuleSpec("mmcv._ext", None))
    vars(module).update({each.__name__: each for each in _FALLBACKS}, __getattr__=_absent)
    return module


def _absent(name: str) -> Callable[..., NoReturn]:
    """mmcv looks up every operator as it is imported, so only a call may fail."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnavailableError(
            f"The model needs mmcv's compiled operator {name}, which this mmcv lacks.",
            "Install the compiled mmcv in place of mmcv-lite. Without it, graphport supplies: "
            f"{', '.join(each.__name__ for each in _FALLBACKS)}.",
        )

    return refuse
