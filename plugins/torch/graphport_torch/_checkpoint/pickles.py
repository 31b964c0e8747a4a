"""Parsing a pickle into inert records, and turning those into plain data.

A pickle is a program that imports names and calls them. This parser writes each import and call
down instead of making it, so it needs no list of safe names. ``pickle.Unpickler`` is not used:
even with ``find_class`` overridden, it calls and changes whatever that method returns.
"""

from __future__ import annotations

import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np


@dataclass(frozen=True)
class Placeholder:
    """Stands for a class, function or object that a pickle names. It is never imported."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """A call that a pickle asks for, and what the pickle then puts into the result."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_MARK = object()


def parse(stream: IO[bytes], persistent_load: Callable[[Any], Any]) -> Any:
    """The next pickle in the stream, made of built-in values, placeholders and calls."""
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(_global(*str(argument).split(" ", 1)))
            case "BINPERSID":
                stack.append(persistent_load(stack.pop()))
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case name:
                _apply(name, stack)
    return stack.pop()


def as_dict(node: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or of any class that is pickled like one."""
    if isinstance(node, dict):
        return node
    if isinstance(node, Call) and node.name == "collections.OrderedDict" and node.args:
        return {_as_key(key): value for key, value in node.args[0]}  # as Python 2 wrote it
    if isinstance(node, Call) and (node.entries or node.name == "collections.OrderedDict"):
        return node.entries
    return None


def _as_key(node: Any) -> Any:
    """A value that is safe to hash. Deeply nested tuples would overflow the C stack."""
    nested = isinstance(node, tuple) and any(isinstance(item, tuple) for item in node)
    return Call("builtins.tuple", ()) if nested else node


def _apply(opcode: str, stack: list[Any]) -> None:
    """Carry out an opcode that works on the stack alone."""
    match opcode:
        case _ if opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        case "MARK":
            stack.append(_MARK)
        case "POP":
            stack.pop()
        case "POP_MARK":
            _pop_to_mark(stack)
        case "EMPTY_LIST":
            stack.append([])
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_SET":
            stack.append(Call("builtins.set", ()))
        case "FROZENSET":
            stack.append(Call("builtins.frozenset", (_pop_to_mark(stack),)))
        case "TUPLE":
            stack.append(tuple(_pop_to_mark(stack)))
        case "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(_pop(stack, int(opcode[-1]))))
        case "APPEND" | "APPENDS" | "ADDITEMS":
            items = _pop(stack, 1) if opcode == "APPEND" else _pop_to_mark(stack)
            elements = stack[-1].elements if isinstance(stack[-1], Call) else stack[-1]
            elements.extend(items)
        case "SETITEM" | "SETITEMS":
            items = _pop(stack, 2) if opcode == "SETITEM" else _pop_to_mark(stack)
            entries = stack[-1].entries if isinstance(stack[-1], Call) else stack[-1]
            entries.update(zip(map(_as_key, items[::2]), items[1::2], strict=True))
        case "STACK_GLOBAL":
            stack.append(_global(*_pop(stack, 2)))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            callee, args, *_ = _pop(stack, 3 if opcode == "NEWOBJ_EX" else 2)
            stack.append(Call(callee.name, tuple(args)))
        case "BUILD":
            state = stack.pop()
            stack[-1].state = state
        case _:
            raise ValueError(f"torch.save does not write the pickle opcode {opcode}")


def _global(module: str, name: str) -> Placeholder:
    # Protocol 2, which torch uses, writes the names of Python 2.
    return Placeholder(".".join(("builtins" if module == "__builtin__" else module, name)))


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _pop_to_mark(stack: list[Any]) -> list[Any]:
    items = []
    while (item := stack.pop()) is not _MARK:
        items.append(item)
    return items[::-1]


# Numbers and text only: the bytes of any other kind of array may be taken for pointers.
_PLAIN_DTYPE = re.compile(r"[biufcSU][1-9]\d*")


def to_plain(root: Any, other: Callable[[Call, Callable[[Any], Any]], Any] | None = None) -> Any:
    """Built-in values and numpy arrays, with a placeholder for each object of another kind.

    ``other`` makes something else of such an object. It gets the function that converts parts.
    """
    # Each node is converted once, so sharing cannot multiply the work and cycles end.
    converted: dict[int, Any] = {}

    def convert(node: Any) -> Any:
        if not isinstance(node, dict | list | tuple | Call):
            return node
        if id(node) not in converted:
            converted[id(node)] = Placeholder("circular reference")
            converted[id(node)] = rebuild(node)
        return converted[id(node)]

    def rebuild(node: Any) -> Any:
        if (entries := as_dict(node)) is not None:
            return {convert(key): convert(value) for key, value in entries.items()}
        match node:
            case list() | tuple():
                return type(node)(map(convert, node))
            case Call("builtins.set" | "builtins.frozenset"):
                members = node.args[0] if node.args else node.elements
                return frozenset(convert(_as_key(member)) for member in members)
            case Call(elements=[_, *_]):
                return convert(node.elements)
        value = _from_numpy(node) if node.name.startswith("numpy.") else _bytes(node)
        if value is None:
            return other(node, convert) if other else Placeholder(node.name)
        return value

    return convert(root)


def _bytes(node: Any) -> bytes | None:
    match node:
        case bytes() | bytearray():
            return bytes(node)
        # Protocol 2 has no bytes: Python 3 writes a call that encodes text, Python 2 the text.
        case Call("_codecs.encode", (str(text), "latin1")) | str(text):
            return text.encode("latin1")
        case Call("builtins.bytes" | "builtins.bytearray", ()):
            return b""
        case Call("builtins.bytearray", (content,)):
            return _bytes(content)
    return None


def _dtype(node: Any) -> np.dtype[Any] | None:
    match node:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" as byte_order, *_)):
            return np.dtype(byte_order + code) if _PLAIN_DTYPE.fullmatch(code) else None
    return None


def _from_numpy(call: Call) -> Any:
    """A dtype, array or number, built from bytes and never by numpy's own unpickling."""
    match call.name.rpartition(".")[2], call.args, call.state:
        case "scalar", (dtype, data), _:
            array = _array(data, dtype, (), "C")
            return None if array is None else array.item()
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            return _array(data, dtype, shape, "F" if fortran else "C")
        case "_frombuffer", (data, dtype, shape, order), _:
            return _array(data, dtype, shape, order)
    return _dtype(call)


def _array(data_node: Any, dtype_node: Any, shape: Any, order: Any) -> Any:
    data, dtype = _bytes(data_node), _dtype(dtype_node)
    if data is None or dtype is None:
        return None
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()
