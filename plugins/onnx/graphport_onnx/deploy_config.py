"""Reading a backend's section of a deploy config."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from graphport.plugin import RequestError

__all__ = ["choice", "require_cpu", "section"]


def section(backend: str, value: object, name: str, known: Collection[str]) -> Mapping[str, Any]:
    """The ``value`` of that ``name``, if it is a dict of keys that are ``known`` to ``backend``."""
    value = value or {}
    if not isinstance(value, Mapping):
        raise RequestError(f"The deploy config's {name} is not a dict.", "Write it as dict(...).")
    if listed := ", ".join(f"{name}.{key}" for key in value if key not in known):
        raise RequestError(
            f"The {backend} backend has no use for {listed} in a deploy config.",
            "Check its spelling, or remove it.",
        )
    return value


def choice(values: Mapping[str, Any], key: str, meanings: Mapping[Any, Any]) -> Any:
    """The one of the ``meanings`` that ``values`` has for ``key``. The first is the default."""
    given = values.get(key, next(iter(meanings)))
    for known, meaning in meanings.items():
        if given == known:
            return meaning
    raise RequestError(
        f"The deploy config's {key} cannot be {given!r}.",
        f"Give {' or '.join(map(repr, meanings))}.",
    )


def require_cpu(backend: str, device: str | None) -> None:
    """Refuse any other ``device``, for a ``backend`` that has no choice."""
    if device not in (None, "cpu"):
        raise RequestError(f"The {backend} backend cannot use --device {device}.", "Leave it out.")
