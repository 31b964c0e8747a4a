"""The three ways from a text detector's maps to polygons, and measuring polygons."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
import pyclipper

from graphport.plugin import Tensors, UnavailableError, pip_line
from graphport_vision._description import Array
from graphport_vision._host_ops import HostOps
from graphport_vision._text.description import Disks, Growing, Outlining, TextRegions

#: Clipper works on whole numbers, so pixels are cut into this many parts.
_FINE = 64

#: A point walks across the centre in steps of this share of its radius.
_STEP = 0.03
# A radius of 0 would never arrive.
_STEPS_AT_A_TIME, _MAX_ITERATIONS = 128, 1000


def outlines(probabilities: Array, rule: Outlining) -> list[tuple[float, Array]]:
    """Each piece's score, and its polygon in the map's pixels."""
    inside = (probabilities > rule.threshold).astype(np.uint8)
    contours, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    found = []
    for contour in contours[: rule.most_contours]:
        core = cv2.approxPolyDP(contour, rule.tolerance * cv2.arcLength(contour, True), True)[:, 0]
        if len(core) < 4 or (score := _mean_inside(probabilities, core)) < rule.least_score:
            continue
        polygon = _grown(core, rule.growth)
        if len(polygon) and rule.shape == "quad":
            rectangle = cv2.minAreaRect(polygon)
            polygon = cv2.boxPoints(rectangle)[: 4 * (min(rectangle[1]) >= rule.least_side)]
        if len(polygon) >= 4:
            found.append((score, polygon))
    return found


def _mean_inside(probabilities: Array, polygon: Array) -> float:
    left, top, width, height = cv2.boundingRect(polygon)
    mask = np.zeros((height, width), np.uint8)
    cv2.fillPoly(mask, [polygon - (left, top)], (1,))
    return float(
        probabilities[top : top + height, left : left + width][mask > 0].mean(dtype=np.float64)
    )


def _grown(polygon: Array, growth: float) -> Array:
    """Empty if it falls apart, or gets a hole."""
    length = np.linalg.norm(polygon - np.roll(polygon, 1, 0), axis=1).sum()
    offset = pyclipper.PyclipperOffset()
    offset.AddPath(polygon.tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    parts = offset.Execute(cv2.contourArea(polygon) * growth / length)
    return np.array(parts[0] if len(parts) == 1 else [], np.float32).reshape(-1, 2)


def areas(polygons: Sequence[Array]) -> Array:
    return np.array([cv2.contourArea(each.astype(np.float32)) for each in polygons])


def shared_areas(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """[first, second]."""
    shared = np.zeros((len(first), len(second)))
    ours, theirs = (
        np.reshape([(each.min(0), each.max(0)) for each in side], (-1, 2, 2))
        for side in (first, second)
    )
    near = ((ours[:, None, 0] < theirs[:, 1]) & (theirs[:, 0] < ours[:, None, 1])).all(2)
    for row, column in np.argwhere(near):
        clipper = pyclipper.Pyclipper()
        try:
            clipper.AddPath((first[row] * _FINE).round().tolist(), pyclipper.PT_SUBJECT)
            clipper.AddPath((second[column] * _FINE).round().tolist(), pyclipper.PT_CLIP)
        except pyclipper.ClipperException:  # one of them has no area
            continue
        parts = clipper.Execute(pyclipper.CT_INTERSECTION)
        shared[row, column] = sum(map(pyclipper.Area, parts)) / _FINE**2
    return shared


def grown_regions(maps: Array, rule: Growing) -> list[tuple[float, Array]]:
    """Each region's score, and its polygon in the input's pixels."""
    probabilities, cores = HostOps().sigmoid(maps[[0, rule.kernel]])
    text = probabilities > rule.text_threshold
    kernels = (text & (cores > rule.kernel_threshold)).astype(np.uint8)
    seeds = cv2.connectedComponents(kernels, connectivity=4)[1]
    seeds = seeds * (np.bincount(seeds.ravel())[seeds] >= rule.least_kernel_area)
    labels = _grow(seeds, text, maps[rule.kernel + 1 :], rule.reach)

    rows, columns = np.nonzero(labels)
    order = np.argsort(labels[rows, columns], kind="stable")
    pixels = np.column_stack([columns, rows]).astype(np.int32)[order]
    found = []
    for points in np.split(pixels, np.bincount(labels.ravel())[1:].cumsum()):
        if not len(points):
            continue
        score = float(probabilities[points[:, 1], points[:, 0]].mean(dtype=np.float64))
        demands = (len(points) >= rule.least_area, score > rule.least_score)
        if (any if rule.either else all)(demands) and len(polygon := _around(points, rule)) >= 4:
            found.append((score, polygon * np.float32(rule.stride)))
    return found


def _grow(seeds: Array, text: Array, vectors: Array, reach: float | None) -> Array:
    """Breadth first, a whole front at a time, in the order that a queue of pixels would have."""
    labels, free = np.pad(seeds, 1).ravel(), np.pad(text & (seeds == 0), 1).ravel()
    width = seeds.shape[1] + 2
    if reach is not None:
        vectors = np.pad(vectors, ((0, 0), (1, 1), (1, 1))).reshape(len(vectors), -1).T
        sums = np.stack([np.bincount(labels, each) for each in vectors.T], 1)
        means = sums / np.bincount(labels).clip(1)[:, None]
    front = np.flatnonzero(labels)
    while len(front):
        places = (front[:, None] + [-width, width, -1, 1]).ravel()
        owners = labels[front].repeat(4)
        joining = free[places]
        if reach is not None:
            joining &= ((vectors[places] - means[owners]) ** 2).sum(1) < reach**2
        places, owners = places[joining], owners[joining]
        first = np.sort(np.unique(places, return_index=True)[1])
        front = places[first]
        labels[front], free[front] = owners[first], False
    return labels.reshape(-1, width)[1:-1, 1:-1]


def _around(points: Array, rule: Growing) -> Array:
    if rule.shape == "quad":
        return cv2.boxPoints(cv2.minAreaRect(points))
    corner = points.min(0)
    mask = np.zeros(np.ptp(points, axis=0)[::-1] + 1, np.uint8)
    mask[tuple((points - corner).T[::-1])] = 1
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return np.asarray(contours[0][:, 0] + corner, np.float32)


def disk_regions(maps: Array, rule: Disks) -> list[tuple[float, Array]]:
    """Each region's score, and its polygon in the maps' pixels."""
    try:
        from skimage.morphology import skeletonize
    except ImportError as error:
        raise UnavailableError(
            "TextSnake's polygons need scikit-image.", f"Run: {pip_line('install', 'scikit-image')}"
        ) from error
    text, centre = HostOps().sigmoid(maps[:2])
    centre = centre * text
    sin, cos = maps[2:4] * np.sqrt(1 / (maps[2] ** 2 + maps[3] ** 2 + 1e-8))
    radii, found = maps[4], []
    for contour in _contours(centre > rule.centre_threshold, cv2.RETR_EXTERNAL):
        if cv2.contourArea(contour) < rule.least_area:
            continue
        part = cv2.drawContours(np.zeros(text.shape, np.uint8), [contour], -1, (1,), cv2.FILLED)
        line = np.nonzero(skeletonize(part))  # type: ignore[no-untyped-call]
        start = np.column_stack(line)
        step = _STEP * radii[line][:, None] * np.column_stack([cos[line], -sin[line]])
        y, x = ((_walk(start, step, part) + _walk(start, -step, part)) / 2).astype(int).T
        disks = np.column_stack([x, y, radii[y, x] * rule.growth])[np.argsort(-centre[y, x])]
        covered = np.zeros_like(part)
        for across, down, radius in _merged(disks, rule.merging):
            if radius > 1:
                cv2.circle(covered, (int(across), int(down)), int(radius), (1,), cv2.FILLED)
        outlines = _contours(covered, cv2.RETR_TREE)
        if outlines and len(outlines[0]) > 4 and cv2.contourArea(outlines[0]) > 0:
            score = float(text[covered > 0].mean(dtype=np.float64))
            found.append((score, outlines[0][:, 0].astype(np.float32)))
    return found


def _contours(mask: Array, which: int) -> list[Array]:
    return list(cv2.findContours(mask.astype(np.uint8), which, cv2.CHAIN_APPROX_SIMPLE)[0])


def _walk(start: Array, step: Array, part: Array) -> Array:
    """Where each point (y, x) stands before its next step would leave the part."""
    inside = np.pad(part, 1).astype(bool)
    inside[:, 1] = False  # as in mmocr, no point steps into the first column
    taken, walking = np.zeros(len(start)), np.arange(len(start))
    for _ in range(_MAX_ITERATIONS):
        counts = taken[walking, None] + np.arange(1, _STEPS_AT_A_TIME + 1)
        places = start[walking, None] + counts[..., None] * step[walking, None]
        y, x = (places.astype(int).clip(-1, part.shape) + 1).transpose(2, 0, 1)
        steps = inside[y, x].cumprod(1).sum(1)
        taken[walking] += steps
        if not len(walking := walking[steps == _STEPS_AT_A_TIME]):
            break
    return np.asarray(start + taken[:, None] * step)


def _merged(disks: Array, share: float) -> list[Array]:
    """The disks (x, y, radius) come best first, and each takes in those that are close."""
    merged = []
    while len(disks):
        close = np.hypot(*(disks[:, :2] - disks[0, :2]).T) <= (disks[:, 2] + disks[0, 2]) * share
        close[0] = True
        merged.append(disks[close].mean(0))
        disks = disks[~close]
    return merged


def regions_of(record: Tensors) -> TextRegions:
    polygons = np.split(record["points"], record["lengths"].cumsum())[:-1]
    return TextRegions(tuple(polygons), record["scores"])
