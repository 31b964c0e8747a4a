"""Running a bundle's table with the installed engine. The bundle's own library is never loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import Artifact, Request, Tensors
from graphport_native._engine import Engine, Results
from graphport_native._options import KernelOptions
from graphport_vision import DECODED

#: With more, a small model's layers are too short to share.
_USUAL_THREADS = 4


def table_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.layers"


def detection_type(keypoints: int, scored: bool) -> np.dtype[Any]:
    """As the delivered header has it."""
    start = [("boxes", "f4", (4,)), ("scores", "f4"), ("labels", "i4")]
    return np.dtype([*start, *_keypoint_fields(keypoints, scored)])


def _keypoint_fields(count: int, scored: bool) -> list[Any]:
    return [("keypoints", "f4", (count, 2)), ("keypoint_scores", "f4", (count * scored,))]


class EngineRunner:
    thread_safe = True

    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._origins, self._vectors = artifact.built["outputs"], artifact.built["vectors"]
        usual = 1 if artifact.few_runs else min(len(os.sched_getaffinity(0)), _USUAL_THREADS)
        kernels = request.read(KernelOptions).native_kernels
        self._engine = Engine(table_file(artifact).read_bytes(), request.threads or usual, kernels)
        facts = self._engine.facts
        points = facts.keypoints, facts.has_keypoint_scores
        self._detection = detection_type(*points)
        start = [("boxes", "f4", (4,)), ("factors", "f4", (1,)), ("scores", "f4", (facts.classes,))]
        self._anchor = np.dtype([*start, *_keypoint_fields(*points)])

    def run(self, feeds: Tensors) -> Tensors:
        (batch,) = feeds.values()
        rows = list(map(self._run_one, batch))
        return {name: np.array([row[name] for row in rows]) for name in self._origins}

    def close(self) -> None:
        self._engine.close()

    def _run_one(self, image: NDArray[Any]) -> Mapping[str, Any]:
        facts, results, wanted = self._engine.facts, Results(), set(self._origins.values())
        held: dict[str, Any] = {}
        if wanted & {"map", "anchors"}:
            shapes, anchors = self._engine.shapes(
                *(image.shape[:2] if image.dtype == np.uint8 else image.shape[1:])
            )
            maps = [np.empty(shape, np.float32) for shape in shapes]
            places = np.array([each.ctypes.data for each in maps], np.uintp)
            results.maps = places.ctypes.data
            names = (name for name, origin in self._origins.items() if origin == "map")
            held["map"] = {
                n: m.ravel() if n in self._vectors else m for n, m in zip(names, maps, strict=True)
            }
        if "anchors" in wanted:
            held["anchors"] = np.empty(anchors, self._anchor)
            results.decoded = held["anchors"].ctypes.data
        if "scores" in wanted:
            held["scores"] = {"scores": np.empty(facts.classes, np.float32)}
            results.scores = held["scores"]["scores"].ctypes.data
        if "detections" in wanted:
            rows, count = np.zeros(facts.max_detections, self._detection), np.zeros(1, np.int32)
            rows["labels"] = -1
            results.detections, results.capacity = rows.ctypes.data, len(rows)
            results.count = count.ctypes.data
            held["detections"] = {"num_dets": count} | {n: rows[n] for n in rows.dtype.names or ()}
        self._engine.run(image, results)
        return {
            name: held[origin][name.removeprefix(DECODED) if origin == "anchors" else name]
            for name, origin in self._origins.items()
        }
