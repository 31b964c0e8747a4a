"""Holding a recipe's keys and values to the options that are installed."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from graphport.plugin import (
    Backend,
    Capabilities,
    Options,
    Reducer,
    Registry,
    Request,
    RequestError,
)

#: A job's keys beside the options.
OWN = {"source": str, "output": str, "gpu": bool}
_TABLES = ("jobs", "matrix", "format_version")


class Keys:
    def __init__(self, registry: Registry, *, trusted: bool) -> None:
        classes = [each for each in registry.options("convert") if not each.python_only]
        self._owners = {name: each for each in classes for name in each.model_fields}
        self._registry, self._trusted = registry, trusted

    def name(self, key: str) -> str:
        """Flags may be written with hyphens too."""
        name = key.replace("-", "_")
        if name in OWN or name in self._owners:
            return name
        if (positive := name.removeprefix("no_")) in self._owners:
            raise RequestError("there is no such key.", f"Write {positive} = false.")
        valid = [each for each in (*OWN, *self._owners, *_TABLES) if each != name]
        (near,) = get_close_matches(name.lower(), valid, n=1, cutoff=0)
        raise RequestError("there is no such key here.", f"The nearest valid key is {near}.")

    def check(self, name: str, value: Any) -> None:
        if name in OWN:
            if not isinstance(value, OWN[name]) or value == "":
                wanted = "true or false" if name == "gpu" else "a text in quotes"
                raise RequestError(f"it cannot be {value!r}.", f"Give {wanted}.")
            return
        owner = self._owners[name]
        if right := _other_type(owner, name, value):
            described = owner.model_fields[name].description
            raise RequestError(f"it cannot be {value!r}: give {right}.", f"{name}: {described}")
        if name == "precision":
            self._check_precision(value)
        if name in owner.run_code and value and not self._trusted:
            raise RequestError(
                "this option can run code, which a recipe does not do by itself.",
                "If you trust the recipe, add --trust-recipe.",
            )

    def _check_precision(self, value: Any) -> None:
        known = {"fp32", "fp16", "bf16", "int8"}  # a cluster's workers may have more plugins
        known |= {reducer.name for reducer in self._registry.all(Reducer)}
        for backend in self._registry.all(Backend):
            if isinstance(backend.capabilities, Capabilities):
                known |= backend.capabilities.precisions
        if isinstance(value, str) and value not in known:
            raise RequestError(f"it cannot be {value!r}.", f"Give one of {sorted(known)}.")

    def check_together(self, options: dict[str, Any]) -> tuple[str, RequestError] | None:
        """The first option that its class refuses, and why."""
        for owner in dict.fromkeys(self._owners[name] for name in options):
            try:
                Request(options).read(owner)
            except RequestError as error:
                own = [name for name in options if self._owners[name] is owner]
                reason = error.__cause__
                faults = reason.errors() if isinstance(reason, ValidationError) else []
                named = (name for fault in faults for name in own if name in fault["loc"][:1])
                return next(named, own[0]), error
        return None


def _other_type(owner: type[Options], name: str, value: Any) -> str | None:
    """Validation would take true for 1 and "no" for false, since flags are texts."""
    annotation = owner.model_fields[name].annotation
    if annotation in (bool, bool | None):
        return None if isinstance(value, bool) else "true or false"
    if annotation in (int, int | None, float, float | None):
        return None if type(value) in (int, float) else "a number, with no quotes"
    parts = value if isinstance(value, list) else [value]
    plain = all(type(part) in (str, int, float, list, dict) for part in parts)
    return None if plain else "a text, a number or a list"
