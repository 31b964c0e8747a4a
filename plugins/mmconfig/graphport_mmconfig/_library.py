"""The operators, functions, methods and constants that a config may use.

The cost of each is checked before it runs. Nothing else can be reached, not even through a format
string.
"""

from __future__ import annotations

import ast
import copy
import math
import operator
import os.path
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphport_mmconfig._inheritance import Inherited
from graphport_mmconfig._limits import (
    CHARACTERS_PER_STEP,
    MAX_LENGTH,
    Budget,
    require_bits,
    require_length,
    require_width,
)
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


_Binary = Callable[[Any, Any], Any]

UNARY: dict[type[ast.unaryop], Callable[[Any], Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}

#: Each operator, and its form in an augmented assignment.
_BINARY: dict[type[ast.operator], tuple[_Binary, _Binary]] = {
    ast.Add: (operator.add, operator.iadd),
    ast.Sub: (operator.sub, operator.isub),
    ast.Mult: (operator.mul, operator.imul),
    ast.MatMult: (operator.matmul, operator.imatmul),
    ast.Div: (operator.truediv, operator.itruediv),
    ast.FloorDiv: (operator.floordiv, operator.ifloordiv),
    ast.Mod: (operator.mod, operator.imod),
    ast.Pow: (operator.pow, operator.ipow),
    ast.LShift: (operator.lshift, operator.ilshift),
    ast.RShift: (operator.rshift, operator.irshift),
    ast.BitAnd: (operator.and_, operator.iand),
    ast.BitOr: (operator.or_, operator.ior),
    ast.BitXor: (operator.xor, operator.ixor),
}

_COMPARISONS: dict[type[ast.cmpop], _Binary] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, holder: item in holder,
    ast.NotIn: lambda item, holder: item not in holder,
}


def calculate(
    budget: Budget, op: ast.operator, left: Any, right: Any, *, in_place: bool = False
) -> Any:
    if isinstance(op, ast.Mod) and isinstance(left, str):
        return budget.admit(Formatter(budget).percent(left, right))
    if isinstance(left, dict | set):
        budget.weigh((left, right))
    elif isinstance(op, ast.Mult):
        for sequence, times in ((left, right), (right, left)):
            if isinstance(sequence, str | list | tuple) and isinstance(times, int):
                require_length(len(sequence) * times)
    elif isinstance(left, int) and isinstance(right, int):
        grows = isinstance(op, ast.LShift) or (isinstance(op, ast.Pow) and abs(left) > 1)
        require_bits(right if grows else 0)
    return budget.admit(_BINARY[type(op)][in_place](left, right))


def compare(budget: Budget, op: ast.cmpop, left: object, right: object) -> bool:
    by_hash = isinstance(op, ast.In | ast.NotIn) and isinstance(right, dict | set)
    budget.weigh(left if by_hash else (left, right))
    return bool(_COMPARISONS[type(op)](left, right))


@dataclass(frozen=True)
class Symbol:
    """Stands for a module, class or function, so that a config never holds a real one."""

    name: str


def _listed(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    # An iterator would hide its size and contents from the budget.
    return lambda *args, **kwargs: list(function(*args, **kwargs))


def _round(number: Any, ndigits: int | None = None) -> Any:
    require_width(abs(ndigits or 0))
    return round(number, ndigits)


def _range(budget: Budget, *bounds: int) -> list[int]:
    numbers = range(*bounds)[: MAX_LENGTH + 1]
    require_length(len(numbers))
    budget.spend(len(numbers))
    return list(numbers)


def _sum(budget: Budget, items: Any, start: Any = 0) -> Any:
    if not isinstance(start, list | tuple):
        return sum(items, start)
    for item in items:
        start = calculate(budget, ast.Add(), start, item)
    return start


def _pow(budget: Budget, base: Any, exp: Any) -> Any:
    return calculate(budget, ast.Pow(), base, exp)


_MATH = "ceil cos exp floor log log10 log2 pow sin sqrt"
_PATHS = "basename dirname join normpath split splitext"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, all, any, divmod, len, max, min, sorted)},
    **{kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)},
    **{kind.__name__: _listed(kind) for kind in (enumerate, reversed, zip)},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    **{f"os.path.{name}": getattr(os.path, name) for name in _PATHS.split()},
    "copy.copy": copy.copy,
    "copy.deepcopy": copy.deepcopy,
    "mmengine.config.ConfigDict": lambda *args, **kwargs: Inherited(dict(*args, **kwargs)).copy(),
    "round": _round,
}
#: Functions that can cost far more than their arguments weigh.
_METERED: dict[str, Callable[..., Any]] = {"pow": _pow, "range": _range, "sum": _sum}

#: Members of these read as their own names: ``trt.Logger.INFO`` is ``"INFO"``.
_ENUMS = {
    "tensorrt.Logger": "INTERNAL_ERROR ERROR WARNING INFO VERBOSE",
    "tensorrt.CalibrationAlgoType": (
        "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION"
    ),
}
_CONSTANTS: dict[str, object] = {
    **{f"{m}.{n}": getattr(math, n) for m in ("math", "numpy") for n in ("e", "inf", "pi")},
    **{f"{enum}.{name}": name for enum, names in _ENUMS.items() for name in names.split()},
}

_TEXT_METHODS = (
    "capitalize count endswith find format index isdigit join lower lstrip partition removeprefix "
    "removesuffix replace rpartition rsplit rstrip split startswith strip title upper zfill"
)
_LIST_METHODS = "append clear copy count extend index insert pop remove reverse sort"
_DICT_METHODS = "clear copy get items keys pop setdefault update values"
_METHODS: dict[type, list[str]] = {
    str: _TEXT_METHODS.split(),
    list: _LIST_METHODS.split(),
    tuple: ["count", "index"],
    dict: _DICT_METHODS.split(),
    Inherited: [*_DICT_METHODS.split(), "merge"],
}
#: Methods whose cost does not grow with the value that they are called on.
_CHEAP_METHODS = ("append", "extend", "get", "setdefault", "update")


def look_up(name: str) -> object:
    """The constant or symbol that has this full name."""
    return _CONSTANTS.get(name, Symbol(name))


def call_function(budget: Budget, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name != "len":
        # dict() only stores its keyword arguments.
        _pay_for(budget, args if name == "dict" else [*args, *kwargs.values()])
    if name in _METERED:
        return budget.admit(_METERED[name](budget, *args, **kwargs))
    if name not in _FUNCTIONS:
        raise NotDataError(f"a call of `{name}`")
    return budget.admit(_FUNCTIONS[name](*args, **kwargs))


def call_method(
    budget: Budget, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    if name not in _METHODS.get(type(owner), ()):
        raise no_attribute(owner, name)
    price = _pay_for(budget, [*args, *kwargs.values()])
    if isinstance(owner, str):
        # Searching, replacing and joining can cost the product of the two lengths.
        budget.spend(len(owner) * (1 + price // CHARACTERS_PER_STEP))
        if name == "format":
            return budget.admit(Formatter(budget).vformat(owner, args, kwargs))
        if name == "zfill" and args:
            require_width(args[0])
    elif name not in _CHEAP_METHODS:
        budget.weigh(owner)
    result = getattr(owner, name)(*args, **kwargs)
    return budget.admit(list(result) if name in ("items", "keys", "values") else result)


def _pay_for(budget: Budget, arguments: list[Any]) -> int:
    # Strings cost extra here, because list(), zip() and others make an item of each character.
    characters = sum(len(argument) for argument in arguments if isinstance(argument, str))
    budget.spend(characters)
    return characters + budget.weigh(arguments)


def no_attribute(owner: object, name: str) -> Exception:
    """The error for an attribute that is not offered. Executing helps only if Python has it."""
    kind = "dict" if isinstance(owner, dict) else type(owner).__name__
    if hasattr(type(owner), name):
        return NotDataError(f"`{kind}.{name}`")
    return AttributeError(f"this {kind} has no attribute {name!r}")
