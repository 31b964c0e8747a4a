"""What a checkpoint and its config say of the data: class names and validation images.

No data set is built or opened for this.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from graphport.plugin import ValidationSet, note
from graphport_openmmlab._pipeline.steps import kind_of, test_dataset
from graphport_torch import Checkpoint


def class_names(
    checkpoint: Checkpoint,
    config: Mapping[str, Any],
    trained_with: Mapping[str, Any] | None,
    codebase: str,
    count: int,
) -> tuple[str, ...]:
    """The names of a model's ``count`` classes, or else their numbers.

    A stock config names its usual data set, and the checkpoint's own the one that was used.
    """
    if trained_with and test_dataset(trained_with) and not stated_names(config):
        config = trained_with
    for found in _candidate_names(checkpoint, config, codebase):
        names = [found] if isinstance(found, str) else found
        if isinstance(names, list | tuple) and len(names) == count:
            return tuple(map(str, names))
    note(
        f"Neither the checkpoint nor the config names {count} classes, "
        "so their numbers are used as names. Give names with --labels."
    )
    return tuple(map(str, range(count)))


def stated_names(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that the config spells out, and not those of a data set's class."""
    dataset = test_dataset(config)
    for place in (dataset.get("metainfo"), dataset, config.get("metainfo")):
        names = _classes(place)
        if names and isinstance(names, str | list | tuple):
            return (names,) if isinstance(names, str) else tuple(map(str, names))
    return ()


def _classes(metainfo: Any) -> Any:
    return (
        metainfo.get("classes", metainfo.get("CLASSES")) if isinstance(metainfo, Mapping) else None
    )


def _candidate_names(
    checkpoint: Checkpoint, config: Mapping[str, Any], codebase: str
) -> Iterator[Any]:
    yield _classes(checkpoint.meta.get("dataset_meta"))
    yield _classes(checkpoint.meta)
    yield stated_names(config)
    # Only a plain name is looked up: the registry would import a dotted one.
    name = kind_of(test_dataset(config))
    for scope in dict.fromkeys(
        [codebase, "mmdet" if codebase in ("mmyolo", "mmrotate") else codebase]
    ):
        known = import_module(f"{scope}.registry").DATASETS.module_dict
        yield _classes(getattr(known.get(name), "METAINFO", None))


_SEGMENTATION_SUFFIXES = {"CityscapesDataset": "_leftImg8bit.png"}


def validation_sets(config: Mapping[str, Any]) -> tuple[ValidationSet, ...]:
    """The config's validation images: several sets where it concatenates data sets.

    Paths start from the current folder.
    """
    loader = config.get("val_dataloader") or config.get("test_dataloader")
    return tuple(filter(None, map(_validation_set, _unwrapped(loader))))


def _unwrapped(settings: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(settings, list | tuple):
        for each in settings:
            yield from _unwrapped(each)
    elif isinstance(settings, Mapping):
        wrapped = settings.get("dataset") or settings.get("datasets")
        yield from _unwrapped(wrapped) if wrapped else [settings]


def _validation_set(dataset: Mapping[str, Any]) -> ValidationSet | None:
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
