"""The images of a client's self-test, and the results that it must give for them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from graphport import Predictor
from graphport.pipeline import stored_expectations
from graphport.plugin import Observation, OpenBundle, note
from graphport_vision import Detector, Segmentation
from graphport_vision.tasks import ImageAdapter, leeway_of

#: How near a result must be: its places in pixels plus a share of its box, its score in points
#: plus a share of itself up to ``most``, and its mask by IoU. ``rows`` is the share of results
#: that must be so, since rounding decides between boxes of nearly equal scores.
_EXACT = {"pixels": 1, "box": 0, "mask": 0.95, "rows": 0.8}
_EXACT |= {"points": 1e-4, "score": 0.02, "most": 2e-3}
#: Each kind of CPU rounds a lower precision in its own way.
_REDUCED = {"pixels": 2, "box": 0.1, "mask": 0.8, "rows": 0.5}
_REDUCED |= {"points": 0.02, "score": 0.25, "most": 0.15}
_MOST_ROWS, _MOST_IMAGES = {"detections": 20, "classes": 5}, 20
#: A bundle stores the masks of its best few detections alone.
_STORED_MASKS = 5
#: The label of a pixel that is not compared.
_UNSURE = -1
#: A source that rounds worse than this many times the usual is no measure for a client.
_MOST_LEEWAY = 2
_TILE = (331, 293)


def self_test_files(opened: OpenBundle, own_images: Sequence[Path]) -> dict[str, bytes]:
    manifest, target, adapter = opened.bundle.manifest, opened.targets[0], opened.adapter
    assert isinstance(adapter, ImageAdapter)
    photos = adapter.examples()
    cases = list(_stored(opened, adapter, photos))
    own = [adapter.read(path) for path in adapter.find(own_images)[:_MOST_IMAGES]]
    reduced = manifest.precision != "fp32"
    if own or target.backend.availability(target.request).can_run:
        with Predictor(opened) as predict:
            # At a lower precision, the source's results differ by all that the budget allows.
            cases = [(i, predict(i) if reduced or kept is None else kept) for i, kept in cases]
            cases += [(image, predict(image)) for image in (*_strips(photos), *own)]
    cases = [(image, result) for image, result in cases if result is not None]
    rounding = target.backend.capabilities_for(target.request).rounding
    limits = _REDUCED if reduced else _EXACT | {"most": _EXACT["most"] + rounding}
    files, entries = {}, []
    for number, (image, result) in enumerate(cases):
        files[f"self-test/{number}.png"] = cv2.imencode(".png", image)[1].tobytes()
        entries.append({"image": f"{number}.png", **_expected(result, limits)})
    if not any(entry["count"] for entry in entries):
        note("The bundle's photos show nothing to test the program on. Add some with --images.")
    expected = {"limits": limits, "images": entries}
    return files | {"self-test/expected.json": f"{json.dumps(expected)}\n".encode()}


def _stored(
    opened: OpenBundle, adapter: ImageAdapter[Any], photos: Sequence[Any]
) -> Iterator[tuple[Any, Any]]:
    """The example photos that the bundle keeps at the size that a client gives them.

    Each has the source's result, or None where verification did not hold the model that near.
    """
    masks = adapter.model.decoding.masks if isinstance(adapter.model, Detector) else None
    stored = stored_expectations(opened.bundle) if opened.bundle.manifest.evidence else []
    for photo in photos:
        sample = adapter.prepare(photo)
        for case in stored:
            if all(np.array_equal(case.sample.get(key, ()), each) for key, each in sample.items()):
                result = adapter.recorded_result(record := case.results[Observation.FINAL])
                if isinstance(result, Segmentation):
                    # Ties are left out. So are edges, where a graph's own mask is only resized.
                    sure = record["inside" if adapter.model.outputs == "final" else "clear"]
                    result = replace(result, mask=np.where(sure, result.mask, _UNSURE))
                loose = (masks and masks.gives_boxes) or leeway_of(case.sample) > _MOST_LEEWAY
                yield photo, None if loose else result
                break


def _strips(photos: Sequence[Any]) -> tuple[Any, Any]:
    """A tall and a wide image, with odd sides. No photo is tall, and each has few objects."""
    tiles = [cv2.resize(photo, _TILE, interpolation=cv2.INTER_AREA) for photo in photos]
    return np.vstack(tiles[:2]), np.hstack([tiles[0][:, ::-1], tiles[2], tiles[0]])


def _expected(result: Any, limits: Mapping[str, float]) -> dict[str, Any]:
    if isinstance(result, Segmentation):
        runs = replace(result, mask=result.mask - _UNSURE).to_json()["mask"]
        labels = [label + _UNSURE for label in runs["labels"]]
        # A mask of one class alone would also come from a program that does nothing.
        return {"mask": runs | {"labels": labels}, "count": max(len({*labels} - {_UNSURE}) - 1, 0)}
    ((key, rows),) = result.to_json().items()
    for row in rows[_STORED_MASKS:]:
        row.pop("mask", None)
    listed = rows[: _MOST_ROWS[key]]
    # How many rows have a score from that floor up. A program without NMS has far more.
    floor = listed[-1]["score"] if len(listed) < len(rows) else 0
    count = sum(row["score"] >= floor - limits["points"] for row in rows)
    return {key: listed, "floor": floor, "count": count}
