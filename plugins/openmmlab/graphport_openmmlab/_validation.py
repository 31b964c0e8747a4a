"""Where a config says that its validation images lie. No data set is built for this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphport.plugin import ValidationSet
from graphport_openmmlab._pipeline.steps import kind_of

_SEGMENTATION_SUFFIXES = {"CityscapesDataset": "_leftImg8bit.png"}


def validation_sets(config: Mapping[str, Any]) -> tuple[ValidationSet, ...]:
    """Several where data sets are concatenated. Paths start from the current folder."""
    loader = config.get("val_dataloader") or config.get("test_dataloader")
    return tuple(filter(None, map(_describe, _inner(loader))))


def _inner(settings: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(settings, list | tuple):
        for each in settings:
            yield from _inner(each)
    elif isinstance(settings, Mapping):
        wrapped = settings.get("dataset") or settings.get("datasets")
        yield from _inner(wrapped) if wrapped else [settings]


def _describe(dataset: Mapping[str, Any]) -> ValidationSet | None:
    kind = kind_of(dataset)
    root = Path(str(dataset.get("data_root") or ""))
    prefix, listed = dataset.get("data_prefix"), dataset.get("ann_file")
    suffix = ""
    if isinstance(prefix, Mapping):
        if "seg_map_path" in prefix:  # mmseg lists names without their suffix
            suffix = str(dataset.get("img_suffix") or _SEGMENTATION_SUFFIXES.get(kind, ".jpg"))
        if "sub_data_root" in prefix:  # and so does Pascal VOC
            prefix, suffix = f"{prefix['sub_data_root']}/JPEGImages".lstrip("/"), ".jpg"
        else:
            prefix = prefix.get("img") or prefix.get("img_path")
    if kind == "ImageNet" and (split := dataset.get("split")):
        prefix = prefix or split
        if not listed and (root / f"meta/{split}.txt").is_file():
            listed = f"meta/{split}.txt"
    if not (prefix or listed or (kind == "CustomDataset" and dataset.get("data_root"))):
        return None  # such as CIFAR, which has no image files
    indices = dataset.get("indices")
    return ValidationSet(
        root / str(prefix or ""),
        root / str(listed) if listed else None,
        suffix=suffix,
        indices=tuple(indices) if isinstance(indices, list) else indices,
    )
