"""String formatting with bounded output, and no way to reach an attribute."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from graphport_mmconfig._limits import CHARACTERS_PER_STEP, Budget, require_width
from graphport_mmconfig._refusal import NotDataError

_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #0-9.*]*)(.?)", re.DOTALL)


class Formatter(string.Formatter):
    """Serves ``str.format``, f-strings and ``%``."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "." in field_name:
            raise NotDataError("an attribute in a format field")
        self._budget.spend(len(field_name))
        return super().get_field(field_name, args, kwargs)

    def convert_field(self, value: object, conversion: str | None) -> Any:
        self._budget.weigh(value)
        return super().convert_field(value, conversion)

    def format_field(self, value: object, format_spec: str) -> str:
        self._budget.spend(len(format_spec))
        _widest(format_spec)
        return self._budget.admit(format(value, format_spec))

    def percent(self, template: str, values: object) -> str:
        self._budget.admit(template)
        weight = self._budget.weigh(values)
        for field in _PERCENT_FIELD.finditer(template):
            # Both would hide a width from the check below.
            if "*" in field[1] or field[2] == "(":
                raise NotDataError("a % field with * or with nested brackets")
            self._budget.spend(weight + len(field[1]) + _widest(field[1]) // CHARACTERS_PER_STEP)
        return template % values


def _widest(spec: str) -> int:
    """The largest number in a format spec, which must be within the limit."""
    width = max(map(int, re.findall(r"\d+", spec)), default=0)
    require_width(width)
    return width
