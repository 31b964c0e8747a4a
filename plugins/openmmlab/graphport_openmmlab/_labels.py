"""Class names, from the checkpoint or the config. No data set is opened."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from graphport.plugin import note
from graphport_openmmlab._pipeline.steps import kind_of, test_dataset
from graphport_torch import Checkpoint


def class_names(
    checkpoint: Checkpoint, config: Mapping[str, Any], codebase: str, count: int
) -> tuple[str, ...]:
    for found in _candidates(checkpoint, config, codebase):
        names = [found] if isinstance(found, str) else found
        if isinstance(names, list | tuple) and len(names) == count:
            return tuple(map(str, names))
    note(
        f"Neither the checkpoint nor the config names {count} classes, "
        "so their numbers serve as names."
    )
    return tuple(map(str, range(count)))


def _candidates(checkpoint: Checkpoint, config: Mapping[str, Any], codebase: str) -> Iterator[Any]:
    def classes(metainfo: Any) -> Any:
        return (
            metainfo.get("classes", metainfo.get("CLASSES"))
            if isinstance(metainfo, Mapping)
            else None
        )

    dataset = test_dataset(config)
    yield classes(checkpoint.meta.get("dataset_meta"))
    yield classes(checkpoint.meta)
    yield classes(dataset.get("metainfo"))
    yield classes(dataset)
    yield classes(config.get("metainfo"))
    # Only a plain name is looked up: the registry would import a dotted one.
    name = kind_of(dataset)
    for scope in dict.fromkeys(
        [codebase, "mmdet" if codebase in ("mmyolo", "mmrotate") else codebase]
    ):
        known = import_module(f"{scope}.registry").DATASETS.module_dict
        yield classes(getattr(known.get(name), "METAINFO", None))
