"""What the checkpoint or the config knows of the keypoints. No data set is opened."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphport.plugin import RequestError, brief, note
from graphport_openmmlab._parts import Built
from graphport_openmmlab._pipeline.steps import kind_of, test_dataset
from graphport_openmmlab._stack.workarounds import keypoints_as_data
from graphport_vision.pose import Skeleton


@dataclass(frozen=True)
class Keypoints:
    names: tuple[str, ...]
    skeleton: Skeleton
    #: The keypoint that each one is in a mirror. None if that is not known.
    mirrored: list[int] | None = None

    def only(self, kept: Sequence[int]) -> Keypoints:
        places = {old: new for new, old in enumerate(kept)}
        links, sigmas = self.skeleton.links, self.skeleton.sigmas
        skeleton = Skeleton(
            links=tuple((places[a], places[b]) for a, b in links if a in places and b in places),
            sigmas=tuple(sigmas[old] for old in kept if sigmas),
        )
        return Keypoints(tuple(self.names[old] for old in kept), skeleton)


def keypoints_of(built: Built, count: int) -> Keypoints:
    """The names, skeleton and mirror pairs of a model's ``count`` keypoints."""
    try:
        for meta in _candidates(built):
            if isinstance(meta, Mapping) and meta.get("num_keypoints") == count:
                return _read(meta, count)
    except (AssertionError, LookupError, OSError, TypeError, ValueError) as error:
        raise RequestError(
            f"The description of the data set's keypoints cannot be used. {brief(error)}",
            "Check the data set's metainfo. A path in it starts from the current folder.",
        ) from error
    note(
        f"Neither the checkpoint nor the config describes {count} keypoints, "
        "so their numbers are used as names."
    )
    return Keypoints(tuple(map(str, range(count))), Skeleton())


def _read(meta: Mapping[str, Any], count: int) -> Keypoints:
    names = {int(number): str(name) for number, name in meta["keypoint_id2name"].items()}
    places = range(count)  # which refuses a number that is no keypoint's
    sigmas = tuple(round(float(sigma), 6) for sigma in meta["sigmas"])
    skeleton = Skeleton(
        links=tuple((places[a], places[b]) for a, b in meta["skeleton_links"]),
        sigmas=sigmas if len(sigmas) == count and min(sigmas) > 0 else (),
    )
    mirrored = [places[meta["flip_indices"][place]] for place in places]
    return Keypoints(tuple(names[number] for number in sorted(names)), skeleton, mirrored)


def _candidates(built: Built) -> Iterator[Any]:
    from mmpose.datasets.datasets.utils import parse_pose_metainfo
    from mmpose.registry import DATASETS

    yield built.model.metainfo
    yield built.meta.get("dataset_meta")
    inner = test_dataset(built.config)
    outer = (built.config.get("test_dataloader") or {}).get("dataset") or {}
    # Only a plain name is looked up: the registry would import a dotted one.
    usual = getattr(DATASETS.module_dict.get(kind_of(inner)), "METAINFO", None)
    for metainfo in filter(None, (outer.get("metainfo"), inner.get("metainfo"), usual)):
        with keypoints_as_data(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it takes the file from its own package
            parsed = parse_pose_metainfo(metainfo)
        yield parsed
