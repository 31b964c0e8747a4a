"""Interprets the expressions and statements of a config, over plain values."""

from __future__ import annotations

import ast
import builtins
from collections import ChainMap
from collections.abc import Collection, Iterator
from typing import Any

from graphport_mmconfig._classes import is_class_at
from graphport_mmconfig._imports import Uses, bound_name, key_of
from graphport_mmconfig._inheritance import Inherited
from graphport_mmconfig._library import (
    UNARY,
    Formatter,
    Symbol,
    calculate,
    call_function,
    call_method,
    compare,
    look_up,
    no_attribute,
)
from graphport_mmconfig._limits import Budget
from graphport_mmconfig._refusal import NotDataError, RefusalError, as_refusal


class _Evaluator:
    """Gives expressions their values, and binds values to names, items and attributes."""

    def __init__(
        self, names: dict[str, Any], budget: Budget, class_variables: Collection[str] = ()
    ) -> None:
        self.names = ChainMap(names)
        self.budget = budget
        #: Names that the file also gives as a ``type``, and that may therefore hold a class.
        self.class_variables = class_variables

    def value(self, node: ast.expr) -> Any:
        return self.value_for(None, node)

    def value_for(self, key: object, node: ast.expr) -> Any:
        """Under a key such as ``type``, an imported class reads as its dotted name.

        Anywhere else an imported name may be a constant, whose value only executing can tell.
        """
        result = self._value_or_symbol(node)
        if not isinstance(result, Symbol):
            return result
        if is_class_at(key, result.name):
            return result.name
        raise as_refusal(NotDataError(f"`{result.name}` as a value"), node.lineno)

    def each(self, node: ast.expr) -> Iterator[Any]:
        for item in self.value(node):
            self.budget.spend(1)
            yield item

    def bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                self._unpack(targets, value)
            case _:
                self.store(*self.slot(target), value)

    def slot(self, target: ast.expr) -> tuple[Any, Any]:
        """The container and the key that a name, item or attribute refers to."""
        match target:
            case ast.Name(name):
                return self.names, name
            case ast.Subscript(holder, ast.Slice(lower, upper, step)):
                sequence = self.value(holder)
                bounds = [bound and self.value(bound) for bound in (lower, upper, step)]
                return sequence, slice(*bounds)
            case ast.Subscript(holder, key):
                return self.value(holder), self._key(key)
            case ast.Attribute(holder, name):
                return _with_attribute(self.value(holder), name), name
        raise unsupported(target)

    def store(self, holder: Any, key: Any, value: Any) -> None:
        if isinstance(holder, Inherited):
            self.budget.weigh(value)
        holder[key] = value
        if isinstance(key, slice):
            self.budget.admit(holder)

    def _value_or_symbol(self, node: ast.expr) -> Any:
        try:
            self.budget.spend(1)
            return self._evaluate(node)
        except Exception as error:
            raise as_refusal(error, node.lineno) from None

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as constant):
                return self.budget.admit(constant)
            case ast.Name(name):
                return self._named(name)
            case ast.Call():
                return self._call(node)
            case ast.List(items):
                return self._spread(items)
            case ast.Tuple(items):
                return tuple(self._spread(items))
            case ast.Set(items):
                return call_function(self.budget, "set", [self._spread(items)], {})
            case ast.Dict():
                return self._dict(node)
            case ast.Attribute(holder, name):
                owner = self._value_or_symbol(holder)
                if isinstance(owner, Symbol):
                    return look_up(f"{owner.name}.{name}")
                return _with_attribute(owner, name).__getattr__(name)
            case ast.Subscript():
                holder, key = self.slot(node)
                return self.budget.admit(holder[key]) if isinstance(key, slice) else holder[key]
            case ast.UnaryOp(op, operand):
                return UNARY[type(op)](self.value(operand))
            case ast.BinOp(left, op, right):
                return calculate(self.budget, op, self.value(left), self.value(right))
            case ast.BoolOp(op, operands):
                for operand in operands:
                    result = self.value(operand)
                    if bool(result) == isinstance(op, ast.Or):
                        break
                return result
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp(test, body, orelse):
                return self._value_or_symbol(body if self.value(test) else orelse)
            case ast.JoinedStr(parts):
                return self.budget.admit("".join([self.value(part) for part in parts]))
            case ast.FormattedValue(field, conversion, spec):
                formatter = Formatter(self.budget)
                letter = chr(conversion) if conversion > 0 else None
                converted = formatter.convert_field(self.value(field), letter)
                return formatter.format_field(converted, self.value(spec) if spec else "")
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return self.budget.admit([scope.value(item) for scope in self._comprehend(loops)])
            case ast.SetComp(item, loops):
                return {scope._key(item) for scope in self._comprehend(loops)}
            case ast.DictComp(key, item, loops):
                return {scope._key(key): scope.value(item) for scope in self._comprehend(loops)}
        raise unsupported(node)

    def _named(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if hasattr(builtins, name):
            return Symbol(name)
        raise RefusalError(
            f"`{name}` is not defined",
            f"Define it first. A value from a base is written _base_.{name}.",
        )

    def _key(self, node: ast.expr) -> Any:
        key = self.value(node)
        self.budget.weigh(key)
        return key

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.each(node.value) if isinstance(node, ast.Starred) else [self.value(node)]
        return self.budget.admit(items)

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, item in zip(node.keys, node.values, strict=True):
            if key:
                name = self._key(key)
                result[name] = self.value_for(name, item)
            else:
                result.update(self._mapping(item))
        return result

    def _mapping(self, node: ast.expr) -> dict[Any, Any]:
        """The operand of ``**``."""
        mapping = {**self.value(node)}
        self.budget.weigh(list(mapping))
        return mapping

    def _call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute):
            owner = self._value_or_symbol(node.func.value)
            if not isinstance(owner, Symbol):
                return call_method(self.budget, owner, node.func.attr, *self._arguments(node))
            function = look_up(f"{owner.name}.{node.func.attr}")
        else:
            function = self._value_or_symbol(node.func)
        if not isinstance(function, Symbol):
            raise TypeError(f"a {type(function).__name__} cannot be called")
        return call_function(self.budget, function.name, *self._arguments(node))

    def _arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = self._spread(node.args)
        kwargs: dict[str, Any] = {}
        for word in node.keywords:
            if word.arg:
                more = {word.arg: self.value_for(word.arg, word.value)}
            else:
                more = self._mapping(word.value)
            for name, value in more.items():
                if name in kwargs:
                    raise RefusalError(f"`{name}` is given twice", line=word.lineno)
                kwargs[name] = value
        return args, kwargs

    def _compare(self, node: ast.Compare) -> bool:
        left = self.value(node.left)
        for op, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value(operand)
            if not compare(self.budget, op, left, right):
                return False
            left = right
        return True

    def _comprehend(self, loops: list[ast.comprehension]) -> Iterator[_Evaluator]:
        """Yield a scope of its own, once for each item that the comprehension makes."""
        scope = _Evaluator({}, self.budget)
        scope.names = self.names.new_child()
        return scope._loop(loops)

    def _loop(self, loops: list[ast.comprehension]) -> Iterator[_Evaluator]:
        first, *rest = loops
        for item in self.each(first.iter):
            self.bind(first.target, item)
            if all(self.value(condition) for condition in first.ifs):
                yield from self._loop(rest) if rest else [self]

    def _unpack(self, targets: list[ast.expr], value: Any) -> None:
        items = list(value)
        self.budget.spend(len(items) + 1)
        for start, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = start + len(items) - len(targets) + 1
                items[start:end] = [items[start:end]]
        if len(items) != len(targets):
            raise ValueError(f"{len(items)} values cannot be assigned to {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.bind(target.value if isinstance(target, ast.Starred) else target, item)


def _with_attribute(owner: object, name: str) -> Inherited:
    """Only inherited dicts have attributes, and those are their keys."""
    if not isinstance(owner, Inherited) or name.startswith("__"):
        raise no_attribute(owner, name)
    return owner


def unsupported(node: ast.AST) -> NotDataError:
    """The refusal of a kind of syntax, which quotes its start."""
    text = ast.unparse(node).strip().partition("\n")[0]
    return NotDataError(f"`{text[:60]}{' ...' if len(text) > 60 else ''}`")


_Jump = ast.Break | ast.Continue | None


def interpret(
    statements: list[ast.stmt], uses: Uses, names: dict[str, Any], budget: Budget
) -> None:
    """Do to ``names`` what executing the statements would do."""
    if needed := next(uses.imports_with_effect(), None):
        raise as_refusal(unsupported(needed), needed.lineno)
    if jump := _block(statements, _Evaluator(names, budget, uses.as_types)):
        raise RefusalError(f"`{ast.unparse(jump)}` is outside a loop", line=jump.lineno)


def _value_to_assign(target: ast.expr, expression: ast.expr, scope: _Evaluator) -> Any:
    holds_class = isinstance(target, ast.Name) and target.id in scope.class_variables
    return scope.value_for("type" if holds_class else key_of(target), expression)


def _block(statements: list[ast.stmt], scope: _Evaluator) -> _Jump:
    for statement in statements:
        try:
            scope.budget.spend(1)
            if jump := _statement(statement, scope):
                return jump
        except Exception as error:
            raise as_refusal(error, statement.lineno) from None
    return None


def _statement(node: ast.stmt, scope: _Evaluator) -> _Jump:
    match node:
        case ast.Assign(targets, expression):
            value = _value_to_assign(targets[-1], expression, scope)
            scope.budget.spend(len(targets))
            for target in targets:
                scope.bind(target, value)
        case ast.AnnAssign(target, _, ast.expr() as expression):
            scope.bind(target, _value_to_assign(target, expression, scope))
        case ast.AugAssign(target, op, expression):
            holder, key = scope.slot(target)
            old = scope.value(target) if isinstance(target, ast.Name) else holder[key]
            new = calculate(scope.budget, op, old, scope.value(expression), in_place=True)
            scope.store(holder, key, new)
        case ast.Expr(expression):
            scope.value(expression)
        case ast.Delete(targets):
            for target in targets:
                holder, key = scope.slot(target)
                del scope.budget.admit(holder)[key]
        case ast.If(test, body, orelse):
            return _block(body if scope.value(test) else orelse, scope)
        case ast.For(target, items, body, orelse):
            for item in scope.each(items):
                scope.bind(target, item)
                if isinstance(_block(body, scope), ast.Break):
                    return None
            return _block(orelse, scope)
        case ast.Break() | ast.Continue():
            return node
        case ast.Assert(test, message):
            if not scope.value(test):
                raise RefusalError(f"an assertion fails: {ast.unparse(message or test)[:200]}")
        case ast.Import(aliases):
            scope.budget.spend(len(aliases))
            for alias in aliases:
                name = bound_name(alias)
                scope.names[name] = look_up(alias.name if alias.asname else name)
        case ast.ImportFrom(str(module), aliases, 0) if aliases[0].name != "*":
            scope.budget.spend(len(aliases))
            for alias in aliases:
                scope.names[bound_name(alias)] = look_up(f"{module}.{alias.name}")
        case ast.Pass():
            pass
        case _:
            raise unsupported(node)
    return None
