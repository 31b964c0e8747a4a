"""Python's operators, with the cost of each checked before it runs."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from graphport_mmconfig._formatting import Formatter
from graphport_mmconfig._limits import Budget, require_bits, require_length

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
