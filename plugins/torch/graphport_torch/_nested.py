"""Tensors inside tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

Place = tuple[str, ...]


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if (parts := _parts(value)) is None:
        yield place, value
    for key, part in (parts or {}).items():
        yield from leaves(part, (*place, str(key)))


def tensors_in(value: Any) -> list[tuple[Place, Tensor]]:
    return [(place, leaf) for place, leaf in leaves(value) if isinstance(leaf, Tensor)]


def refilled(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same structure around other tensors."""
    if (parts := _parts(value)) is None:
        return next(tensors) if isinstance(value, Tensor) else value
    filled = {key: refilled(part, tensors) for key, part in parts.items()}
    if isinstance(value, Mapping):
        return filled
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(filled.values())
    changed = copy.copy(value)
    for name, part in filled.items():
        object.__setattr__(changed, name, part)
    return changed
